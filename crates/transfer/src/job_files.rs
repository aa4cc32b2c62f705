//! What a job's ad says about its files.

use std::borrow::Cow;
use std::path::PathBuf;
use std::sync::Arc;

use eyrie_classad::{Ad, path_from_text};
use eyrie_job::attr;
use eyrie_wire::{Cipher, Stream};
use rustix::io::Errno;

use crate::command::{LAYOUT, LAYOUT_VERSION, SentFiles};
use crate::directory_access::DirectoryAccess;
use crate::file_name::is_url;
use crate::outcome::{SEND_FAILED, TransferError};
use crate::remaps::Remaps;

pub(crate) const NULL_FILE: &str = "/dev/null";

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

    /// Its cluster and process.
    pub(crate) fn id(&self) -> (i64, i64) {
        (self.ad.int(attr::CLUSTER_ID).unwrap_or(0), self.ad.int(attr::PROC_ID).unwrap_or(0))
    }

    pub(crate) fn owner(&self) -> Cow<'_, str> {
        self.ad.string(attr::OWNER).unwrap_or_default()
    }

    /// Whether it is a job of `eyrie submit -- COMMAND`.
    pub(crate) fn is_command(&self) -> bool {
        self.ad.int(LAYOUT) == Some(LAYOUT_VERSION)
    }

    /// An attribute that names one file.
    pub(crate) fn file_attribute(&self, attribute: &str) -> Option<Cow<'_, str>> {
        self.ad.string(attribute).filter(|path| !path.is_empty() && path != NULL_FILE)
    }

    /// An attribute that names files with commas between them. To be unset is not to be empty.
    pub(crate) fn list_attribute(&self, attribute: &str) -> Option<Vec<String>> {
        let list = self.ad.string(attribute)?;
        Some(list.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(String::from).collect())
    }

    /// An `Iwd` that is not absolute would mean this process's own folder.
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

    /// All but the executable. Of two with one name, the later wins.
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
        let Some(attribute) = attributes.iter().find(|it| !is_encrypted && self.file_attribute(it).is_some()) else {
            return Ok(());
        };
        let detail = format!("the job has {attribute}, and the connection is clear");
        Err(TransferError::errno(SEND_FAILED, Errno::PERM, detail).with_advice("let the schedd and the worker use AES"))
    }

    pub(crate) fn remaps(&self) -> Remaps {
        Remaps::parse(&self.ad.string(attr::TRANSFER_OUTPUT_REMAPS).unwrap_or_default())
    }

    pub(crate) fn stores_outputs_at_urls(&self) -> bool {
        self.file_attribute(attr::OUTPUT_DESTINATION).is_some_and(|destination| is_url(&destination))
            || self.ad.string(attr::TRANSFER_OUTPUT_REMAPS).is_some_and(|remaps| remaps.contains("://"))
    }
}
