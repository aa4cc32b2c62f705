//! The administrator's expressions for one slot.

use std::sync::Arc;

use eyrie_classad::{Ad, Expr};
use eyrie_config::{BadKnob, Config};

pub(crate) struct Policy {
    /// Those that matchmaking needs too, as attributes.
    pub(crate) published: Ad,
    pub(crate) is_owner: Option<Expr>,
    pub(crate) want_suspend: Option<Expr>,
    pub(crate) suspend: Option<Expr>,
    pub(crate) resume: Option<Expr>,
    pub(crate) preempt: Option<Expr>,
    pub(crate) want_vacate: Option<Expr>,
    pub(crate) kill: Option<Expr>,
    pub(crate) want_hold: Option<Expr>,
    pub(crate) hold_reason: Option<Expr>,
    pub(crate) hold_subcode: Option<Expr>,
    pub(crate) worklife: Option<Expr>,
}

/// What the config says of one slot, and of those that are carved from it.
pub(crate) struct Terms {
    pub(crate) policy: Arc<Policy>,
    /// Its own values for `STARTD_ATTRS`, and the attributes that only it has.
    pub(crate) attributes: Ad,
}

impl Policy {
    pub(crate) fn read(config: &Config, kind: usize) -> Result<Self, BadKnob> {
        let expr = |knob: &str| {
            let general = config.optional::<Expr>(knob)?;
            Ok(config.optional(&format!("SLOT_TYPE_{kind}_{knob}"))?.or(general))
        };
        let mut published = Ad::builder();
        for (name, knob, default) in [
            ("Start", "START", "false"),
            ("Rank", "RANK", "0.0"),
            ("SlotWeight", "SLOT_WEIGHT", "Cpus"),
            ("MaxJobRetirementTime", "MAXJOBRETIREMENTTIME", "0"),
            ("MachineMaxVacateTime", "MachineMaxVacateTime", "0"),
        ] {
            _ = match expr(knob)? {
                Some(expr) => published.set_expr(name, &expr),
                None => published.set_text(name, default),
            };
        }
        Ok(Self {
            published: published.build(),
            is_owner: expr("IS_OWNER")?,
            want_suspend: expr("WANT_SUSPEND")?,
            suspend: expr("SUSPEND")?,
            resume: expr("CONTINUE")?,
            preempt: expr("PREEMPT")?,
            want_vacate: expr("WANT_VACATE")?,
            kill: expr("KILL")?,
            want_hold: expr("WANT_HOLD")?,
            hold_reason: expr("WANT_HOLD_REASON")?,
            hold_subcode: expr("WANT_HOLD_SUBCODE")?,
            worklife: expr("CLAIM_WORKLIFE")?,
        })
    }
}

impl Terms {
    pub(crate) fn read(config: &Config, number: usize, kind: usize, policy: Arc<Policy>) -> Result<Self, BadKnob> {
        let (own, of_kind, mut attributes) = (format!("SLOT{number}_"), format!("SLOT_TYPE_{kind}_"), Ad::builder());
        let prefixes = ["", &of_kind, &own];
        for list in prefixes {
            for name in config.list(&format!("{list}STARTD_ATTRS"))? {
                for prefix in prefixes {
                    config.optional(&format!("{prefix}{name}"))?.map(|expr| attributes.set_expr(&name, &expr));
                }
            }
        }
        Ok(Self { attributes: attributes.merge(&policy.published).build(), policy })
    }
}
