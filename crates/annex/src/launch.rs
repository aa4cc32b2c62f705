//! Launching an annex: writing its instances' user data, and submitting an EC2 job for each.

use std::path::Path;

use eyrie_client::{PoolClient, ScheddClient, load_tool_config};
use eyrie_glidein::AddressList;
use eyrie_host::now;
use eyrie_security::{AccessLevel, Security, SecuritySettings, TokenSpec};
use eyrie_submit::{Submission, SubmitDescription, SubmitSettings};
use eyrie_wire::Address;

use crate::boot::{BootScript, MetadataService};
use crate::error::AnnexLaunchError;
use crate::files::{read_secret, user_data_folder, write_user_data};
use crate::request::{AnnexRequest, PlannedAnnex};
use crate::status::find_annexes;

/// An instance that EC2 took away is replaced, unless that keeps happening. One that shut itself down is not.
const ON_EXIT_REMOVE: &str = r#"substr(EC2StatusReasonCode, 0, 7) =!= "Server." || NumJobStarts >= 20"#;

impl PlannedAnnex<'_> {
    /// Refuses an annex whose jobs could read its token unless the user has agreed. It needs no pool, and
    /// [`PlannedAnnex::launch`] checks the same.
    pub fn check_metadata_service(&self) -> Result<(), AnnexLaunchError> {
        if self.metadata_service().is_none() && !self.request.shares_metadata {
            return Err(AnnexLaunchError::UnknownMetadataService);
        }
        Ok(())
    }

    /// Submits the annex, and gives its cluster.
    pub async fn launch(
        &self,
        pool: &PoolClient,
        schedd: &ScheddClient,
        warn: &mut impl FnMut(&str),
    ) -> Result<u32, AnnexLaunchError> {
        self.check_metadata_service()?;
        let request = self.request;
        let lease_end = now() + request.lease.as_secs() as i64;
        if !find_annexes(pool, schedd, Some(&request.name)).await?.is_empty() {
            return Err(AnnexLaunchError::NameTaken(request.name.clone()));
        }
        // Another schedd may have an annex of this name.
        let user_data = user_data_folder()?.join(format!("{}-{:08x}.sh", request.name, fastrand::u32(..)));
        let boot = BootScript {
            lease_end,
            download: request.download.as_ref().map(|(url, digest)| (url.as_str(), digest.as_str())),
            arguments: &glidein_arguments(request, pool)?,
            token: &token(request, pool)?,
            metadata: self.metadata_service(),
            shares_metadata: request.shares_metadata,
        };
        if boot.metadata.is_none() {
            warn("the endpoint is not AWS's, so without --metadata-url instances read no spot notice");
        }
        write_user_data(&user_data, &boot.script())
            .map_err(|cause| AnnexLaunchError::WriteUserData { path: user_data.clone(), cause })?;

        let description = describe(self, lease_end, &user_data)?;
        let settings = SubmitSettings::read(&load_tool_config("SUBMIT")?)?;
        let mut submission = Submission::new(&description, &settings)?;
        let receipt = schedd.submit(|cluster| submission.next_job(cluster)).await?;
        for warning in submission.warnings().iter().chain(&receipt.warning) {
            warn(warning);
        }
        Ok(receipt.cluster)
    }

    fn metadata_service(&self) -> Option<MetadataService> {
        self.request.metadata.clone().or_else(|| MetadataService::of_endpoint(&self.request.endpoint))
    }
}

fn describe(planned: &PlannedAnnex, lease_end: i64, user_data: &Path) -> Result<SubmitDescription, AnnexLaunchError> {
    let PlannedAnnex { plan, request, terms } = planned;
    let annex = &request.name;
    let text = format!(
        "\
universe = grid
executable = {annex}
batch_name = annex-{annex}
MY.EyrieAnnex = \"{annex}\"
MY.EyrieLeaseEnd = {lease_end}
MY.EyrieJoinTimeout = {}
MY.EyrieCpuCredits = \"{}\"
periodic_remove = time() >= EyrieLeaseEnd
on_exit_remove = {ON_EXIT_REMOVE} || time() >= EyrieLeaseEnd
queue {}",
        request.join_timeout.as_secs_f64().ceil() as i64,
        terms.cpu_credits(),
        request.count
    );
    let mut description =
        SubmitDescription::new("the annex", &text, std::env::current_dir().map_err(AnnexLaunchError::CurrentFolder)?);
    for word in &request.submit_commands {
        let (name, value) = word.split_once('=').ok_or_else(|| AnnexLaunchError::SubmitCommand(word.clone()))?;
        description.set(name, value);
    }
    let own = [
        ("SUBMIT_FILE", String::new()),
        ("grid_resource", format!("ec2 {}", request.endpoint)),
        ("ec2_ami_id", request.image.clone()),
        ("ec2_access_key_id", request.access_key_file.display().to_string()),
        ("ec2_secret_access_key", request.secret_key_file.display().to_string()),
        ("ec2_user_data_file", user_data.display().to_string()),
        ("ec2_instance_type", plan.placements()),
        ("ec2_vpc_subnet", terms.subnets.join(",")),
        ("ec2_spot_price", if request.is_spot { request.max_price.to_string() } else { String::new() }),
    ];
    for (name, value) in own {
        description.set(name, &value.replace('$', "$(DOLLAR)"));
    }
    Ok(description)
}

fn glidein_arguments(request: &AnnexRequest, pool: &PoolClient) -> Result<Vec<String>, AnnexLaunchError> {
    let collectors = match &request.collector {
        Some(collectors) => collectors.clone(),
        None => Vec::from_iter(pool.collectors.iter().map(host_and_port)).join(","),
    };
    let addresses = collectors
        .parse::<AddressList>()
        .map_err(|cause| AnnexLaunchError::Collector { text: collectors.clone(), cause })?;
    if request.collector.is_none() && addresses.is_loopback() {
        return Err(AnnexLaunchError::LoopbackCollector(collectors));
    }
    let mut words = vec![
        format!("--pool={collectors}"),
        format!("--site={}", request.name),
        format!("--idle-exit={}", request.idle_exit.as_secs_f64()),
    ];
    if let Some(slots) = request.slots {
        words.extend([format!("--cpus={slots}"), format!("--set=NUM_SLOTS={slots}")]);
        words.push("--set=SLOT_TYPE_0_PARTITIONABLE=false".into());
    }
    Ok(words)
}

/// The address in the form of `eyrie glidein --pool`.
fn host_and_port(address: &Address) -> String {
    let host = if address.host().contains(':') { format!("[{}]", address.host()) } else { address.host().into() };
    format!("{host}:{}{}", address.port(), address.sock().map_or(String::new(), |sock| format!("?sock={sock}")))
}

/// A token that is signed here allows only what a glidein needs, and ends with the lease.
fn token(request: &AnnexRequest, pool: &PoolClient) -> Result<String, AnnexLaunchError> {
    if let Some(file) = &request.token_file {
        return Ok(read_secret(file)?);
    }
    let settings = SecuritySettings::read(&pool.config)?;
    let user = settings.qualified(&request.identity);
    let key = settings.issuer_key().to_owned();
    let seconds = [request.lease.as_secs() as i64].into_iter().chain(settings.max_token_lifetime()).min();
    let spec = TokenSpec { user: &user, key: &key, scopes: &[AccessLevel::AdvertiseStartd], seconds };
    Security::new(settings, now).mint(&spec).map_err(AnnexLaunchError::Token)
}
