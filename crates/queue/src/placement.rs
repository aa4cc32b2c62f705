//! Where a job runs: all that it takes to find the job again after a restart of the schedd.

use std::fmt;
use std::sync::Arc;

use eyrie_classad::Ad;
use eyrie_job::RunsOn;

/// It is saved beside the job's ad, where the job's owner can neither read nor edit it.
#[derive(Clone, Debug, PartialEq)]
pub enum Placement {
    /// The claims that the job runs on. The list is empty if its record is damaged.
    Slots(Vec<ClaimedSlot>),
    /// The schedd's own host.
    Local,
    /// The record of the job's instance, in JSON, which only the schedd's EC2 code reads.
    Ec2(Arc<str>),
}

/// A claim on one slot. It is stored as the startd's address, a space, and the claim id, which is a secret.
#[derive(Clone, PartialEq)]
pub struct ClaimedSlot {
    text: Arc<str>,
    /// Where the address ends in `text`.
    space: usize,
}

impl Placement {
    pub fn slot(claim: ClaimedSlot) -> Self {
        Self::Slots(vec![claim])
    }

    /// Reads the `claim` column of this job's row in the database.
    pub fn from_stored(job: &Ad, text: Arc<str>) -> Self {
        match RunsOn::of(job) {
            RunsOn::Slot => Self::Slots(text.lines().filter_map(|line| ClaimedSlot::parse(line.into())).collect()),
            RunsOn::Schedd => Self::Local,
            RunsOn::Ec2 => Self::Ec2(text),
        }
    }

    /// The `claim` column of the job's row in the database. Each slot has a line.
    pub fn to_stored(&self) -> Arc<str> {
        match self {
            Self::Slots(claims) => match &claims[..] {
                [only] => only.to_stored(),
                several => Vec::from_iter(several.iter().map(|claim| &*claim.text)).join("\n").into(),
            },
            Self::Local => Arc::default(),
            Self::Ec2(record) => record.clone(),
        }
    }

    pub fn first_slot(&self) -> Option<&ClaimedSlot> {
        match self {
            Self::Slots(claims) => claims.first(),
            Self::Local | Self::Ec2(_) => None,
        }
    }
}

impl ClaimedSlot {
    pub fn new(startd: &str, claim_id: &str) -> Self {
        Self { text: format!("{startd} {claim_id}").into(), space: startd.len() }
    }

    /// Reads what [`Self::to_stored`] gave.
    pub fn parse(text: Arc<str>) -> Option<Self> {
        Some(Self { space: text.find(' ')?, text })
    }

    pub fn to_stored(&self) -> Arc<str> {
        self.text.clone()
    }

    /// The startd's address.
    pub fn startd(&self) -> &str {
        &self.text[..self.space]
    }

    pub fn claim_id(&self) -> &str {
        &self.text[self.space + 1..]
    }
}

impl fmt::Debug for ClaimedSlot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SlotClaim").field("startd", &self.startd()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::ad;

    #[test]
    fn each_placement_is_stored_in_the_databases_form_and_read_back() {
        let claim = || ClaimedSlot::new("<10.0.0.1:9618>", "id#secret");
        for (universe, placement, stored) in [
            (5, Placement::slot(claim()), "<10.0.0.1:9618> id#secret"),
            (5, Placement::Slots(vec![claim(), claim()]), "<10.0.0.1:9618> id#secret\n<10.0.0.1:9618> id#secret"),
            (7, Placement::Local, ""),
            (9, Placement::Ec2(r#"{"fleet": "f"}"#.into()), r#"{"fleet": "f"}"#),
        ] {
            assert_eq!(&*placement.to_stored(), stored);
            assert_eq!(Placement::from_stored(&ad(&format!("JobUniverse = {universe}")), stored.into()), placement);
        }
    }

    #[test]
    fn a_claim_prints_without_its_secret() {
        let claim = ClaimedSlot::new("<10.0.0.1:9618>", "id#secret");
        assert_eq!(claim.claim_id(), "id#secret");
        assert!(!format!("{claim:?}").contains("secret"));
    }
}
