//! Listing and approving the requests for tokens that wait at a collector.

use eyrie_classad::Ad;
use eyrie_daemon::{DaemonClient, DialError};
use eyrie_wire::{Address, Command, WireError};

use crate::pool::PoolClient;

const MAX_REQUESTS: usize = 100_000;

/// The requests at a pool's first collector.
pub struct TokenRequests<'a> {
    client: &'a DaemonClient,
    collector: &'a Address,
}

#[derive(Debug, thiserror::Error)]
pub enum TokenRequestError {
    #[error("COLLECTOR_HOST names no collector; use --pool")]
    NoCollector,
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    Wire(#[from] WireError),
    #[error("{collector}: {reason}")]
    Refused { collector: Box<Address>, reason: String },
    #[error("{0} lists more than {MAX_REQUESTS} requests")]
    TooMany(Box<Address>),
    #[error("it is not waiting, or is not yours to see; try `eyrie token list --requests`")]
    NotWaiting,
}

impl<'a> TokenRequests<'a> {
    pub fn of(pool: &'a PoolClient) -> Result<Self, TokenRequestError> {
        Ok(Self { client: &pool.client, collector: pool.collectors.first().ok_or(TokenRequestError::NoCollector)? })
    }

    /// Gives the requests that this user may see.
    pub async fn list(&self) -> Result<Vec<Ad>, TokenRequestError> {
        self.ask(Command::DC_LIST_TOKEN_REQUEST, &Ad::default()).await
    }

    /// Gives the request that was approved.
    pub async fn approve(&self, id: &str) -> Result<Ad, TokenRequestError> {
        let listed = self.ask(Command::DC_LIST_TOKEN_REQUEST, &Ad::builder().set("RequestId", id).build()).await?;
        let request = listed.into_iter().find(|request| request.string("RequestId").as_deref() == Some(id));
        let request = request.ok_or(TokenRequestError::NotWaiting)?;
        self.ask(Command::DC_APPROVE_TOKEN_REQUEST, &request).await?;
        Ok(request)
    }

    /// The answer ends with an ad that has an `ErrorCode`. Gives the ads before that one.
    async fn ask(&self, command: Command, question: &Ad) -> Result<Vec<Ad>, TokenRequestError> {
        let mut stream = self.client.dial(self.collector, command, None).await?;
        stream.send(stream.message().ad(question)).await?;
        let mut ads = Vec::new();
        while ads.len() < MAX_REQUESTS {
            let ad = stream.receive().await?.ad()?;
            match ad.int("ErrorCode") {
                None => ads.push(ad),
                Some(0) => return Ok(ads),
                Some(_) => {
                    let reason = ad.string("ErrorString").unwrap_or_default().into_owned();
                    return Err(TokenRequestError::Refused { collector: self.collector.clone().into(), reason });
                }
            }
        }
        Err(TokenRequestError::TooMany(self.collector.clone().into()))
    }
}
