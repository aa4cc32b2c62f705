//! What a job's ad says about its files.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use eyrie_classad::{Ad, path_from_text};
use eyrie_job::{JobId, attr};
use eyrie_wire::{Cipher, Stream};
use rustix::io::Errno;

use crate::command::{self, LAYOUT, LAYOUT_VERSION, NamedPaths, SentFiles};
use crate::directory_access::{AllowedFolders, DirectoryAccess};
use crate::file_name::{self, is_url};
use crate::outcome::{SEND_FAILED, TransferError};
use crate::remaps::Remaps;

/// A starter renames a job's `Out` and `Err` to these.
pub(crate) const STREAMS: [(&str, &str); 2] = [("_condor_stdout", "Out"), ("_condor_stderr", "Err")];
pub(crate) const NULL_FILE: &str = "/dev/null";

/// A job's ad, with what else decides where its files are.
#[derive(Clone)]
pub(crate) struct JobFiles {
    pub(crate) ad: Ad,
    pub(crate) spool_folder: PathBuf,
    pub(crate) directory_access: DirectoryAccess,
    pub(crate) sent_files: Arc<SentFiles>,
}

impl JobFiles {
    pub(crate) fn new(ad: Ad, spool: PathBuf) -> Self {
        Self { ad, spool_folder: spool, directory_access: DirectoryAccess::default(), sent_files: Arc::default() }
    }

    pub(crate) fn id(&self) -> JobId {
        JobId::of(&self.ad).unwrap_or_default()
    }

    pub(crate) fn owner(&self) -> Cow<'_, str> {
        self.ad.string(attr::OWNER).unwrap_or_default()
    }

    /// Whether this is a job of `eyrie submit -- COMMAND`.
    pub(crate) fn is_command(&self) -> bool {
        self.ad.int(LAYOUT) == Some(LAYOUT_VERSION)
    }

    /// An attribute that names one file.
    pub(crate) fn file_attribute(&self, attribute: &str) -> Option<Cow<'_, str>> {
        self.ad.string(attribute).filter(|path| !path.is_empty() && path != NULL_FILE)
    }

    /// An attribute that names files with commas between them. `None` if it is unset, which differs from an empty list.
    pub(crate) fn list_attribute(&self, attribute: &str) -> Option<Vec<String>> {
        let list = self.ad.string(attribute)?;
        Some(list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(String::from).collect())
    }

    /// `None` if `Iwd` is not absolute, since such a path would mean this process's own folder.
    pub(crate) fn iwd(&self) -> Option<PathBuf> {
        self.ad.string(attr::IWD).map(|folder| path_from_text(&folder)).filter(|folder| folder.is_absolute())
    }

    pub(crate) fn preserves_paths(&self) -> bool {
        self.ad.boolean(attr::PRESERVE_RELATIVE_PATHS) == Some(true)
    }

    pub(crate) fn event_logs(&self) -> Vec<PathBuf> {
        let folder = self.iwd().unwrap_or_default();
        [attr::USER_LOG, attr::DAGMAN_NODES_LOG]
            .iter()
            .filter_map(|log| Some(folder.join(path_from_text(&self.file_attribute(log)?))))
            .collect()
    }

    pub(crate) fn max_bytes(&self, attribute: &str) -> Option<u64> {
        self.ad.int(attribute)?.checked_mul(1 << 20)?.try_into().ok()
    }

    pub(crate) fn executable(&self) -> Option<Cow<'_, str>> {
        self.file_attribute(attr::CMD).filter(|_| self.ad.boolean(attr::TRANSFER_EXECUTABLE) != Some(false))
    }

    /// The job's inputs, but for the executable. Of two inputs with one name, the later wins.
    pub(crate) fn inputs(&self) -> Vec<String> {
        let mut inputs: Vec<String> =
            self.file_attribute(attr::X509_USER_PROXY).map(String::from).into_iter().collect();
        let plugins = self.ad.string(attr::TRANSFER_PLUGINS).unwrap_or_default();
        inputs.extend(plugins.split(';').filter_map(|plugin| Some(plugin.split_once('=')?.1.trim().into())));
        inputs.extend(
            [attr::TRANSFER_INPUT, attr::PUBLIC_INPUT_FILES]
                .iter()
                .filter_map(|list| self.list_attribute(list))
                .flatten(),
        );
        inputs.extend(["In", "OrigCmd"].iter().filter_map(|file| self.file_attribute(file)).map(String::from));
        // `condor_submit` moves the URLs that have a queue of their own into attributes that this one lists.
        let queues = self.ad.attribute("TransferQueueInputList").and_then(|list| list.expr()?.as_list());
        let lists =
            queues.unwrap_or_default().iter().filter_map(|list| self.list_attribute(list.as_reference()?.1.as_str()));
        inputs.extend(lists.flatten());
        inputs.retain(|input| !input.is_empty());
        inputs
    }

    /// Fails if one of these attributes lists files to be encrypted, and the stream is not.
    pub(crate) fn check_encryption(&self, stream: &Stream, attributes: &[&str]) -> Result<(), TransferError> {
        let is_encrypted = stream.protection().is_some_and(|protection| protection.key.cipher() == Cipher::Aes);
        let Some(attribute) = attributes.iter().find(|name| !is_encrypted && self.file_attribute(name).is_some())
        else {
            return Ok(());
        };
        let detail = format!("the job has {attribute}, and the connection is clear");
        Err(TransferError::errno(SEND_FAILED, Errno::PERM, detail).with_advice("let the schedd and the worker use AES"))
    }

    /// Where `LIMIT_DIRECTORY_ACCESS` lets the job's files be. This blocks.
    pub(crate) fn allowed_folders(&self) -> AllowedFolders {
        let jobs_list = self.list_attribute(attr::LIMIT_DIRECTORY_ACCESS).unwrap_or_default();
        AllowedFolders::new(&self.directory_access, &jobs_list, &self.spool_folder)
    }

    /// The paths that the words of a command name, for a job of `eyrie submit -- COMMAND`.
    pub(crate) fn named_paths(&self, iwd: &Path) -> NamedPaths {
        let listed = |attribute| {
            Vec::from_iter(self.list_attribute(attribute).iter().flatten().map(|path| file_name::percent_decoded(path)))
        };
        let mut inputs = listed(command::MORE_INPUTS);
        let entries = self.list_attribute(attr::TRANSFER_INPUT).unwrap_or_default();
        let relative = entries.iter().filter(|entry| command::keeps_its_path(entry));
        inputs.extend(relative.map(|entry| iwd.join(path_from_text(entry)).components().collect()));
        NamedPaths { inputs, outputs: listed(command::NAMED_OUTPUTS) }
    }

    pub(crate) fn remaps(&self) -> Remaps {
        Remaps::parse(&self.ad.string(attr::TRANSFER_OUTPUT_REMAPS).unwrap_or_default())
    }

    pub(crate) fn stores_outputs_at_urls(&self) -> bool {
        self.file_attribute(attr::OUTPUT_DESTINATION).is_some_and(|destination| is_url(&destination))
            || self.ad.string(attr::TRANSFER_OUTPUT_REMAPS).is_some_and(|remaps| remaps.contains("://"))
    }
}
