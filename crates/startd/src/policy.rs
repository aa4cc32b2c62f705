//! The administrator's policy for a slot, as the config has it: `START`, `RANK`, `PREEMPT` and the rest.
//!
//! `machine::eval_policy` and `machine::job_policy` apply it.

use std::sync::Arc;

use eyrie_classad::{Ad, Binding, EvalContext, EvalScope, Expr, Name};
use eyrie_config::{BadKnob, Config};

/// What the config says of one slot, and of the dynamic slots that are carved from it.
pub(crate) struct SlotConfig {
    pub(crate) policy: Arc<SlotPolicy>,
    /// The slot's own values for `STARTD_ATTRS`, and the published part of its policy.
    pub(crate) attributes: Ad,
}

/// The policy of one slot type.
pub(crate) struct SlotPolicy {
    /// The expressions that matchmaking needs too, as the slot's attributes.
    published: Ad,
    /// The other expressions under their knobs' names, by which they may refer to each other.
    pub(crate) unpublished: Ad,
    pub(crate) is_owner: Option<Expr>,
    pub(crate) want_suspend: JobRule,
    pub(crate) suspend: JobRule,
    /// `CONTINUE`
    pub(crate) resume: JobRule,
    pub(crate) preempt: JobRule,
    pub(crate) want_vacate: JobRule,
    pub(crate) kill: JobRule,
    pub(crate) want_hold: Option<Expr>,
    pub(crate) want_hold_reason: Option<Expr>,
    pub(crate) want_hold_subcode: Option<Expr>,
    pub(crate) claim_worklife: Option<Expr>,
}

/// A knob such as `SUSPEND`, which `SUSPEND_VANILLA` overrides wherever that is true or false.
pub(crate) struct JobRule {
    vanilla: Option<Expr>,
    general: Option<Expr>,
}

/// Two ads that an expression sees as one.
pub(crate) struct AdOverlay<'a> {
    /// This ad wins where both have an attribute.
    pub(crate) above: &'a Ad,
    pub(crate) below: &'a Ad,
}

impl SlotConfig {
    pub(crate) fn read(
        config: &Config,
        slot_number: usize,
        slot_type: usize,
        policy: Arc<SlotPolicy>,
    ) -> Result<Self, BadKnob> {
        let type_prefix = format!("SLOT_TYPE_{slot_type}_");
        let slot_prefix = format!("SLOT{slot_number}_");
        // A knob with a later prefix overrides one with an earlier.
        let prefixes = ["", &type_prefix, &slot_prefix];
        let mut names = config.list("STARTD_ATTRS")?;
        names.extend(config.list("STARTD_LATCH_EXPRS")?);
        names.extend(config.list(&format!("{type_prefix}STARTD_ATTRS"))?);
        names.extend(config.list(&format!("{slot_prefix}STARTD_ATTRS"))?);

        let mut attributes = Ad::builder();
        for name in names {
            for prefix in prefixes {
                if let Some(expr) = config.optional(&format!("{prefix}{name}"))? {
                    attributes.set_expr(&name, &expr);
                }
            }
        }
        Ok(Self { attributes: attributes.merge(&policy.published).build(), policy })
    }
}

impl SlotPolicy {
    pub(crate) fn read(config: &Config, slot_type: usize) -> Result<Self, BadKnob> {
        let read_expr = |knob: &str| {
            let general = config.optional::<Expr>(knob)?;
            Ok(config.optional(&format!("SLOT_TYPE_{slot_type}_{knob}"))?.or(general))
        };
        let mut published = Ad::builder();
        for (name, knob, default) in [
            ("Start", "START", "false"),
            ("Rank", "RANK", "0.0"),
            ("SlotWeight", "SLOT_WEIGHT", "Cpus"),
            ("MaxJobRetirementTime", "MAXJOBRETIREMENTTIME", "0"),
            ("MachineMaxVacateTime", "MachineMaxVacateTime", "0"),
        ] {
            match read_expr(knob)? {
                Some(expr) => published.set_expr(name, &expr),
                None => published.set_text(name, default),
            };
        }
        let mut unpublished = Ad::builder();
        let mut expr = |knob: &str| {
            let found = read_expr(knob)?;
            if let Some(found) = &found {
                unpublished.set_expr(knob, found);
            }
            Ok::<_, BadKnob>(found)
        };
        let mut rule = |knob| Ok(JobRule { vanilla: expr(&format!("{knob}_VANILLA"))?, general: expr(knob)? });
        Ok(Self {
            published: published.build(),
            want_suspend: rule("WANT_SUSPEND")?,
            suspend: rule("SUSPEND")?,
            resume: rule("CONTINUE")?,
            preempt: rule("PREEMPT")?,
            want_vacate: rule("WANT_VACATE")?,
            kill: rule("KILL")?,
            is_owner: expr("IS_OWNER")?,
            want_hold: expr("WANT_HOLD")?,
            want_hold_reason: warn_if_bad(expr("WANT_HOLD_REASON")),
            want_hold_subcode: warn_if_bad(expr("WANT_HOLD_SUBCODE")),
            claim_worklife: expr("CLAIM_WORKLIFE")?,
            unpublished: unpublished.build(),
        })
    }

    /// A slot's ad as the policy sees it, which is with the unpublished expressions.
    pub(crate) fn scope<'a>(&'a self, slot_ad: &'a Ad) -> AdOverlay<'a> {
        AdOverlay { above: slot_ad, below: &self.unpublished }
    }
}

impl JobRule {
    pub(crate) fn is_true<'a>(&'a self, context: &EvalContext<'a>) -> bool {
        let mut exprs = [&self.vanilla, &self.general].into_iter().flatten();
        exprs.find_map(|expr| expr.eval(context).as_bool()) == Some(true)
    }
}

impl EvalScope for AdOverlay<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        self.above.lookup(name).or_else(|| self.below.lookup(name))
    }

    fn names(&self) -> Vec<Name> {
        let uncovered = self.below.names().into_iter().filter(|name| self.above.get(name).is_none());
        self.above.names().into_iter().chain(uncovered).collect()
    }
}

/// Whether a knob is set, and is true in this context.
pub(crate) fn is_true<'a>(expr: &'a Option<Expr>, context: &EvalContext<'a>) -> bool {
    expr.as_ref().is_some_and(|expr| expr.eval(context).is_true())
}

/// A mistake in the wording of a hold costs that wording, and does not stop the startd.
fn warn_if_bad(knob: Result<Option<Expr>, BadKnob>) -> Option<Expr> {
    knob.inspect_err(|why| tracing::warn!("{why}; jobs are held without it")).ok().flatten()
}
