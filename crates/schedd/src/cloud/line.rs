//! A fleet's way to its account and to its owner's files, for one pass.

use std::io::Read;
use std::sync::Arc;

use eyrie_classad::path_from_text;
use eyrie_config::read_text;
use eyrie_ec2::{Ec2Client, Ec2Error};
use eyrie_os_user::on_owner_thread;
use eyrie_os_user::{OsUser, OsUserCache};
use rustix::fs::OFlags;
use tokio::sync::Semaphore;

use super::Access;
use crate::{off_thread, user_file};

/// EC2's limit for user data.
const MAX_FILE: u64 = 16 << 10;

/// Each call holds a thread, which the rest of the schedd needs too.
static CALLS: Semaphore = Semaphore::const_new(32);

#[derive(Clone)]
pub(super) struct Line {
    cloud: Arc<Ec2Client>,
    pub(super) key_id: String,
    pub(super) owner: Arc<OsUser>,
    pub(super) owner_name: String,
}

impl Line {
    pub(super) async fn open(Access { owner, url, keys }: &Access, accounts: &OsUserCache) -> Result<Self, Ec2Error> {
        let owner_name = owner.clone();
        let owner = accounts.find(&owner_name).await.map_err(Ec2Error::Refused)?;
        let key_id = read_key(&owner_name, &owner, &keys[0]).await?;
        let secret = read_key(&owner_name, &owner, &keys[1]).await?;
        Ok(Self { cloud: Ec2Client::new(url, &key_id, &secret).into(), key_id, owner, owner_name })
    }

    pub(super) async fn ask<T: Send + 'static>(&self, call: impl FnOnce(&Ec2Client) -> T + Send + 'static) -> T {
        let cloud = self.cloud.clone();
        let _turn = CALLS.acquire().await;
        off_thread(move || call(&cloud)).await
    }
}

/// With the owner's rights.
pub(super) async fn read(name: &str, owner: &Arc<OsUser>, path: String) -> Result<Vec<u8>, Ec2Error> {
    let owner = owner.clone();
    let mut bytes = Vec::new();
    on_owner_thread(name, move || {
        let read = owner.act(|| {
            user_file::open(&path_from_text(&path), OFlags::RDONLY)?.take(MAX_FILE + 1).read_to_end(&mut bytes)
        });
        match read.flatten() {
            Ok(size) if size as u64 > MAX_FILE => {
                Err(Ec2Error::Refused(format!("{path} is larger than EC2 allows, {MAX_FILE} bytes")))
            }
            Ok(_) => Ok(bytes),
            Err(why) => Err(Ec2Error::Refused(format!("cannot read {path}: {why}"))),
        }
    })
    .await
}

async fn read_key(name: &str, owner: &Arc<OsUser>, path: &str) -> Result<String, Ec2Error> {
    let text = read_text(&*read(name, owner, path.into()).await?).unwrap_or_default();
    let key = text.trim();
    let is_key = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    is_key.then(|| key.into()).ok_or_else(|| Ec2Error::Refused(format!("{path} must hold a key and nothing else")))
}
