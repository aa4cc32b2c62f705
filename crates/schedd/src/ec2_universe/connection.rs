//! A fleet's way to its EC2 account and to its owner's files. It is opened anew for each listing, so a new key is
//! noticed.

use std::fs::Permissions;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use eyrie_classad::path_from_text;
use eyrie_config::read_text;
use eyrie_ec2::{Ec2Client, Ec2Error};
use eyrie_os_user::{OsUser, OsUserCache, on_owner_thread};
use rustix::fs::OFlags;
use tokio::sync::Semaphore;

use super::record::Ec2Account;
use crate::blocking::off_thread;
use crate::user_file;

/// EC2's limit for user data.
const MAX_FILE_BYTES: u64 = 16 << 10;

#[derive(Clone)]
pub(super) struct Ec2Connection {
    client: Arc<Ec2Client>,
    call_permits: Arc<Semaphore>,
    pub(super) key_id: String,
    pub(super) files: Ec2OwnerFiles,
}

/// Reads and writes files with the rights of the jobs' owner.
#[derive(Clone)]
pub(super) struct Ec2OwnerFiles {
    name: String,
    user: Arc<OsUser>,
}

impl Ec2Connection {
    pub(super) async fn open(
        account: &Ec2Account,
        os_users: &OsUserCache,
        call_permits: Arc<Semaphore>,
    ) -> Result<Self, Ec2Error> {
        let user = os_users.look_up(&account.owner).await.map_err(|why| Ec2Error::Refused(why.to_string()))?;
        let files = Ec2OwnerFiles { name: account.owner.clone(), user };
        let [key_id_file, secret_file] = &account.key_files;
        let key_id = files.read_key(key_id_file).await?;
        let secret = files.read_key(secret_file).await?;
        Ok(Self { client: Ec2Client::new(&account.url, &key_id, &secret).into(), call_permits, key_id, files })
    }

    /// Makes blocking calls to EC2, away from the I/O threads.
    pub(super) async fn call<T: Send + 'static>(&self, call: impl FnOnce(&Ec2Client) -> T + Send + 'static) -> T {
        let client = self.client.clone();
        let _permit = self.call_permits.acquire().await;
        off_thread(move || call(&client)).await
    }
}

impl Ec2OwnerFiles {
    pub(super) async fn read(&self, path: String) -> Result<Vec<u8>, Ec2Error> {
        let user = self.user.clone();
        on_owner_thread(&self.name, move || {
            let mut bytes = Vec::new();
            let read = || {
                user_file::open(&path_from_text(&path), OFlags::RDONLY)?
                    .take(MAX_FILE_BYTES + 1)
                    .read_to_end(&mut bytes)
            };
            match user.with_rights(read).flatten() {
                Ok(size) if size as u64 > MAX_FILE_BYTES => {
                    Err(Ec2Error::Refused(format!("{path} is larger than EC2 allows, {MAX_FILE_BYTES} bytes")))
                }
                Ok(_) => Ok(bytes),
                Err(why) => Err(Ec2Error::Refused(format!("cannot read {path}: {why}"))),
            }
        })
        .await
    }

    /// Only the owner may read the file.
    pub(super) async fn write_private_key(&self, path: String, key: String) -> Result<(), Ec2Error> {
        let user = self.user.clone();
        on_owner_thread(&self.name, move || {
            let write = || {
                let mut file =
                    user_file::open(&path_from_text(&path), OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
                file.set_permissions(Permissions::from_mode(0o600))?;
                writeln!(file, "{key}")
            };
            user.with_rights(write).flatten().map_err(|why| Ec2Error::Refused(format!("cannot write {path}: {why}")))
        })
        .await
    }

    async fn read_key(&self, path: &str) -> Result<String, Ec2Error> {
        let text = read_text(&*self.read(path.into()).await?).unwrap_or_default();
        let key = text.trim();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Ec2Error::Refused(format!("{path} must hold a key and nothing else")));
        }
        Ok(key.into())
    }
}
