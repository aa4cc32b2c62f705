//! Jobs that run in an image.

use eyrie_job::attr;

use super::program::SubmitUniverse;
use crate::SubmitError;
use crate::draft::JobDraft;
use crate::line::SubmitLine;

pub(super) struct ContainerNeeds {
    /// What a slot must offer, as clauses of the job's requirements.
    pub(super) needs: Vec<&'static str>,
    /// The image, if it travels with the job's input.
    pub(super) input: Option<SubmitLine>,
}

pub(super) fn read(draft: &mut JobDraft, universe: SubmitUniverse) -> Result<Option<ContainerNeeds>, SubmitError> {
    let container_image = draft.find(&["container_image", attr::CONTAINER_IMAGE])?;
    let docker_image = draft.find(&["docker_image", attr::DOCKER_IMAGE])?;
    match (universe, (container_image, docker_image)) {
        (SubmitUniverse::Vanilla | SubmitUniverse::Scheduler | SubmitUniverse::Grid, (None, None)) => Ok(None),
        (_, (None, None)) => Err(draft.error("this universe needs a container_image or a docker_image")),
        (SubmitUniverse::Scheduler | SubmitUniverse::Grid, (Some(line), _) | (_, Some(line))) => {
            Err(line.error("a job of this universe has no image"))
        }
        (SubmitUniverse::Docker, (Some(line), _)) | (_, (Some(line), Some(_))) => {
            Err(line.error("this cannot go with docker_image or the docker universe; keep one of them"))
        }
        (SubmitUniverse::Docker, (None, Some(image))) => {
            draft.ad.set(attr::DOCKER_IMAGE, image.unquoted()).set(attr::WANT_DOCKER, true);
            let mut needs = vec!["TARGET.HasDocker"];
            let network = draft.find(&["docker_network_type", attr::DOCKER_NETWORK_TYPE])?;
            if network.is_some_and(|network| !["host", "none", "nat"].contains(&&*network.value)) {
                needs.push("StringListMember(My.DockerNetworkType, TARGET.DockerNetworks)");
            }
            Ok(Some(ContainerNeeds { needs, input: None }))
        }
        (_, (None, Some(image))) => {
            draft
                .ad
                .set(attr::DOCKER_IMAGE, image.unquoted())
                .set(attr::WANT_CONTAINER, true)
                .set("WantDockerImage", true);
            Ok(Some(ContainerNeeds { needs: vec!["TARGET.HasContainer", "TARGET.HasDockerURL"], input: None }))
        }
        (_, (Some(image), None)) => any_runtime(draft, image).map(Some),
    }
}

/// Reads a `container_image`, which any runtime of its kind may run.
fn any_runtime(draft: &mut JobDraft, line: SubmitLine) -> Result<ContainerNeeds, SubmitError> {
    let image = line.unquoted();
    let (want_attribute, need) = match image {
        _ if image.starts_with("docker:") => ("WantDockerImage", "TARGET.HasDockerURL"),
        _ if image.ends_with(".sif") => ("WantSIF", "TARGET.HasSIF"),
        _ => ("WantSandboxImage", "TARGET.HasSandboxImage"),
    };
    let is_on_workers = draft.boolean(&["transfer_container", attr::TRANSFER_CONTAINER])? == Some(false)
        || draft.settings.shared_images.iter().any(|folder| image.starts_with(folder));
    let source = if is_on_workers { "local" } else { image.split_once("://").map_or("cedar", |(scheme, _)| scheme) };
    draft
        .ad
        .set(attr::WANT_CONTAINER, true)
        .set(want_attribute, true)
        .set(attr::CONTAINER_IMAGE, image)
        .set(attr::CONTAINER_IMAGE_SOURCE, source);
    let travels = !["local", "docker", "oras"].contains(&source);
    if travels {
        let name = image.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
        draft.ad.set(attr::CONTAINER_IMAGE, name).set("ContainerImageFullPath", image);
    }
    Ok(ContainerNeeds { needs: vec!["TARGET.HasContainer", need], input: travels.then_some(line) })
}
