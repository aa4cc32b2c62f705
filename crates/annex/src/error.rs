//! Why an annex cannot be planned, launched or found.

use std::io;
use std::path::PathBuf;

use eyrie_classad::SyntaxError;
use eyrie_client::{ActError, JobQueryError, SubmitJobsError, UnnamedUser};
use eyrie_config::{BadKnob, LoadError};
use eyrie_ec2::Ec2Error;
use eyrie_glidein::BadAddressList;
use eyrie_security::TokenError;
use eyrie_submit::SubmitError;

/// A value on the command line that has the wrong form.
#[derive(Debug, thiserror::Error)]
pub enum BadAnnexOption {
    #[error("expected up to 64 letters, digits, `-`, `_` and `.`")]
    Name,
    #[error("expected dollars an hour, such as 0.05")]
    Price,
    #[error("expected http://ADDRESS or http://ADDRESS:PORT")]
    MetadataUrl,
}

/// A file with a key or a token that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("cannot read {}: {cause}", .path.display())]
pub struct UnreadableSecret {
    pub(crate) path: PathBuf,
    pub(crate) cause: io::Error,
}

#[derive(Debug, thiserror::Error)]
pub enum AnnexPlanError {
    #[error("--lease must be between a second and 30 days")]
    Lease,
    #[error("EC2 takes only a --max-price above {lowest}")]
    BidTooLow { lowest: f64 },
    #[error("the plan would not count credits that come by --set; give --unlimited-credits")]
    CreditsBySet,
    #[error("on demand, each type needs its price, as in --type {0}=0.096")]
    NoPrice(String),
    #[error(transparent)]
    Secret(#[from] UnreadableSecret),
    #[error(transparent)]
    Clock(#[from] jiff::Error),
    #[error("cannot get the spot prices: {0}")]
    SpotPrices(Ec2Error),
    #[error("cannot list the subnets: {0}")]
    Subnets(Ec2Error),
    #[error("this account has no subnet {subnet} at {endpoint}")]
    NoSuchSubnet { subnet: String, endpoint: String },
    #[error("this account has no default VPC at {endpoint}; give --subnet")]
    NoDefaultVpc { endpoint: String },
    #[error("{plan}No type can be had at that price; raise --max-price, or name others")]
    NothingAffordable { plan: String },
}

#[derive(Debug, thiserror::Error)]
pub enum AnnexLaunchError {
    #[error(
        "the endpoint is not AWS's, so the instances' metadata service is unknown, and jobs could read the annex's \
         token from it; give --metadata-url to have it closed, or --share-metadata"
    )]
    UnknownMetadataService,
    #[error(transparent)]
    Lookup(#[from] AnnexLookupError),
    #[error("you have an annex {0} already; stop it, or choose another name")]
    NameTaken(String),
    #[error(transparent)]
    Folder(#[from] NoUserDataFolder),
    #[error("--collector {text}: {cause}")]
    Collector { text: String, cause: BadAddressList },
    #[error("no instance could reach {0}; give --collector, and a pool that listens there")]
    LoopbackCollector(String),
    #[error(transparent)]
    Secret(#[from] UnreadableSecret),
    #[error(
        "cannot sign a token; get one of `eyrie token create --scope ADVERTISE_STARTD --lifetime SECONDS`, for --token: {0}"
    )]
    Token(TokenError),
    #[error("cannot write {}: {cause}", .path.display())]
    WriteUserData { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    CurrentFolder(io::Error),
    #[error("--set {0}: expected NAME=VALUE")]
    SubmitCommand(String),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Knob(#[from] BadKnob),
    #[error(transparent)]
    Description(#[from] SubmitError),
    #[error(transparent)]
    Submit(#[from] SubmitJobsError<SubmitError>),
}

#[derive(Debug, thiserror::Error)]
#[error("there is no home folder for the user data; set XDG_STATE_HOME")]
pub struct NoUserDataFolder;

/// Why a user's annexes could not be listed.
#[derive(Debug, thiserror::Error)]
pub enum AnnexLookupError {
    #[error(transparent)]
    User(#[from] UnnamedUser),
    #[error(transparent)]
    Constraint(#[from] SyntaxError),
    #[error(transparent)]
    Query(#[from] JobQueryError),
}

#[derive(Debug, thiserror::Error)]
pub enum AnnexStopError {
    #[error(transparent)]
    Lookup(#[from] AnnexLookupError),
    #[error("you have no annex {0}; see `eyrie annex status`")]
    NoSuchAnnex(String),
    #[error("cannot change jobs at {schedd}: {cause}")]
    Remove { schedd: String, cause: ActError },
    #[error(
        "{instances} instances may still run, and the schedd goes on trying{}",
        .problem.as_ref().map(|problem| format!(": {problem}")).unwrap_or_default()
    )]
    TimedOut { instances: usize, problem: Option<String> },
    #[error(transparent)]
    Folder(#[from] NoUserDataFolder),
}
