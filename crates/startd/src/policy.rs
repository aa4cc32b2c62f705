//! The administrator's expressions for one slot.

use std::sync::Arc;

use eyrie_classad::{Ad, EvalContext, Expr};
use eyrie_config::{BadKnob, Config};

pub(crate) struct SlotPolicy {
    /// Those that matchmaking needs too, as attributes.
    pub(crate) published: Ad,
    /// The others, under their knobs' names, by which they refer to each other.
    pub(crate) unpublished: Ad,
    pub(crate) is_owner: Option<Expr>,
    pub(crate) want_suspend: JobRule,
    pub(crate) suspend: JobRule,
    pub(crate) resume: JobRule,
    pub(crate) preempt: JobRule,
    pub(crate) want_vacate: JobRule,
    pub(crate) kill: JobRule,
    pub(crate) want_hold: Option<Expr>,
    pub(crate) hold_reason: Option<Expr>,
    pub(crate) hold_subcode: Option<Expr>,
    pub(crate) worklife: Option<Expr>,
}

/// A knob such as `SUSPEND`, for which `SUSPEND_VANILLA` stands wherever that is true or false.
pub(crate) struct JobRule {
    vanilla: Option<Expr>,
    general: Option<Expr>,
}

/// What the config says of one slot, and of those that are carved from it.
pub(crate) struct SlotConfig {
    pub(crate) policy: Arc<SlotPolicy>,
    /// Its own values for `STARTD_ATTRS`, and the attributes that only it has.
    pub(crate) attributes: Ad,
}

impl JobRule {
    pub(crate) fn holds<'a>(&'a self, context: &EvalContext<'a>) -> bool {
        [&self.vanilla, &self.general].into_iter().flatten().find_map(|expr| expr.eval(context).as_bool()) == Some(true)
    }
}

impl SlotPolicy {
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
        let mut unpublished = Ad::builder();
        let mut named = |knob: &str| {
            let found = expr(knob)?;
            if let Some(found) = &found {
                unpublished.set_expr(knob, found);
            }
            Ok::<_, BadKnob>(found)
        };
        let mut rule = |knob| Ok(JobRule { vanilla: named(&format!("{knob}_VANILLA"))?, general: named(knob)? });
        Ok(Self {
            published: published.build(),
            want_suspend: rule("WANT_SUSPEND")?,
            suspend: rule("SUSPEND")?,
            resume: rule("CONTINUE")?,
            preempt: rule("PREEMPT")?,
            want_vacate: rule("WANT_VACATE")?,
            kill: rule("KILL")?,
            is_owner: named("IS_OWNER")?,
            want_hold: named("WANT_HOLD")?,
            hold_reason: text_or_none(named("WANT_HOLD_REASON")),
            hold_subcode: text_or_none(named("WANT_HOLD_SUBCODE")),
            worklife: named("CLAIM_WORKLIFE")?,
            unpublished: unpublished.build(),
        })
    }
}

/// A slip in the wording of a hold costs that wording, and does not stop the startd.
fn text_or_none(read: Result<Option<Expr>, BadKnob>) -> Option<Expr> {
    read.inspect_err(|why| tracing::warn!("{why}; jobs are held without it")).ok().flatten()
}

impl SlotConfig {
    pub(crate) fn read(config: &Config, number: usize, kind: usize, policy: Arc<SlotPolicy>) -> Result<Self, BadKnob> {
        let own = format!("SLOT{number}_");
        let of_kind = format!("SLOT_TYPE_{kind}_");
        let mut attributes = Ad::builder();
        let prefixes = ["", &of_kind, &own];
        for list in prefixes {
            let latches = if list.is_empty() { config.list("STARTD_LATCH_EXPRS")? } else { Vec::new() };
            for name in config.list(&format!("{list}STARTD_ATTRS"))?.into_iter().chain(latches) {
                for prefix in prefixes {
                    config.optional(&format!("{prefix}{name}"))?.map(|expr| attributes.set_expr(&name, &expr));
                }
            }
        }
        Ok(Self { attributes: attributes.merge(&policy.published).build(), policy })
    }
}
