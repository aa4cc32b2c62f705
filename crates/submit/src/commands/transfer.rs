//! Whether files are transferred, when, and which.

use eyrie_job::attr;

use super::container::ContainerNeeds;
use super::files;
use crate::SubmitError;
use crate::draft::JobDraft;
use crate::line::{KIB, SubmitLine};

const SHOULD: [(&str, &str); 5] =
    [("YES", "YES"), ("NO", "NO"), ("IF_NEEDED", "IF_NEEDED"), ("TRUE", "YES"), ("FALSE", "NO")];
const WHEN: [(&str, &str); 3] =
    [("ON_EXIT", "ON_EXIT"), ("ON_EXIT_OR_EVICT", "ON_EXIT_OR_EVICT"), ("ON_SUCCESS", "ON_SUCCESS")];

/// `size` is that of the executable and the standard input, in KiB.
pub(super) fn read(draft: &mut JobDraft, container: Option<&ContainerNeeds>, mut size: i64) -> Result<(), SubmitError> {
    let inputs = draft.find(&["transfer_input_files", "TransferInputFiles"])?;
    let inputs: Vec<_> = inputs.iter().chain(container.and_then(|container| container.input.as_ref())).collect();
    let outputs = draft.find(&["transfer_output_files", "TransferOutputFiles"])?;
    mode(draft, inputs.first().copied().or(outputs.as_ref()))?;

    let mut names = Vec::new();
    for (line, name) in inputs.iter().flat_map(|line| line.files().into_iter().map(move |name| (line, name))) {
        size = size.saturating_add(files::input(draft, line, name)?);
        names.push(name);
    }
    if !names.is_empty() {
        draft.ad.set(attr::TRANSFER_INPUT, names.join(","));
    }
    if let Some(line) = outputs {
        draft.ad.set(attr::TRANSFER_OUTPUT, line.files().join(","));
    }
    match draft.find(&["disk_usage", attr::DISK_USAGE])? {
        Some(line) => {
            let usage =
                line.size(KIB).filter(|&size| size > 0).ok_or_else(|| line.error("expected a size, such as 2 GB"))?;
            draft.ad.set(attr::DISK_USAGE, usage)
        }
        None => draft.ad.set(attr::DISK_USAGE, size),
    };
    draft.ad.set(attr::TRANSFER_INPUT_SIZE_MB, size.saturating_add(1023) / 1024);
    Ok(())
}

/// `listed` is a command that names files to transfer.
fn mode(draft: &mut JobDraft, listed: Option<&SubmitLine>) -> Result<(), SubmitError> {
    let asked = draft.find(&["should_transfer_files", attr::SHOULD_TRANSFER_FILES])?;
    let default = draft.settings.should_transfer.as_deref();
    let default = default.map(|value| SubmitLine::of_knob("SUBMIT_DEFAULT_SHOULD_TRANSFER_FILES", value));
    let mut should = asked.as_ref().or(default.as_ref()).map_or(Ok("IF_NEEDED"), |line| line.choice(&SHOULD))?;
    let when_line = draft.find(&["when_to_transfer_output", attr::WHEN_TO_TRANSFER_OUTPUT])?;
    if should == "NO" {
        let executable = draft.find(&["transfer_executable", attr::TRANSFER_EXECUTABLE])?;
        let executable = executable.filter(|line| line.boolean().is_ok_and(|is_wanted| is_wanted));
        let when_line = when_line.filter(|line| !line.value.eq_ignore_ascii_case("NEVER"));
        if let Some(line) = listed.or(when_line.as_ref()).or(executable.as_ref()) {
            return Err(line.error_without_value("should_transfer_files is NO; remove one of the two"));
        }
    } else {
        let when = when_line.as_ref().map_or(Ok("ON_EXIT"), |line| line.choice(&WHEN))?;
        if (should, when) == ("IF_NEEDED", "ON_EXIT_OR_EVICT") {
            if let Some(line) = asked {
                return Err(line.error("ON_EXIT_OR_EVICT needs files to be transferred always; write YES"));
            }
            should = "YES";
        }
        draft.ad.set(attr::WHEN_TO_TRANSFER_OUTPUT, when);
    }
    if let Some(domain) = draft.settings.file_system_domain.as_deref().filter(|_| should != "YES") {
        draft.ad.set(attr::FILE_SYSTEM_DOMAIN, domain);
    }
    draft.ad.set(attr::SHOULD_TRANSFER_FILES, should);
    Ok(())
}
