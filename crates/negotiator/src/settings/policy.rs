//! The knobs that decide who gets which slot.

use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::{Expr, Name};
use eyrie_config::{BadKnob, Config};
use eyrie_matchmaker::{GroupTree, MatchPolicy, PreemptionPolicy, QuotaRules};

use super::limits;

const MATCH_EXPR: &str = "NegotiatorMatchExpr";

pub(super) fn read(config: &Config, groups: Arc<GroupTree>) -> Result<MatchPolicy, BadKnob> {
    let preemption = PreemptionPolicy {
        requirements: config.optional("PREEMPTION_REQUIREMENTS")?,
        rank: config.optional("PREEMPTION_RANK")?,
        early: config.boolean("NEGOTIATOR_CONSIDER_EARLY_PREEMPTION")?,
        partitionable: config.optional("ALLOW_PSLOT_PREEMPTION")?.unwrap_or(false),
    };
    let match_lists = config.boolean("NEGOTIATOR_MATCHLIST_CACHING")?;
    let mut live_usage = !match_lists;
    for name in ["PREEMPTION_REQUIREMENTS_STABLE", "PREEMPTION_RANK_STABLE"] {
        live_usage |= config.optional(name)? == Some(false);
    }
    Ok(MatchPolicy {
        pre_job_rank: config.optional("NEGOTIATOR_PRE_JOB_RANK")?,
        post_job_rank: config.optional("NEGOTIATOR_POST_JOB_RANK")?,
        slot_weight: config.optional("SLOT_WEIGHT")?,
        force_slot_weight: config.boolean("FORCE_NEGOTIATOR_SLOT_WEIGHT")?,
        ignore_weights: !config.boolean("NEGOTIATOR_USE_SLOT_WEIGHTS")?,
        slot_constraint: config.optional("NEGOTIATOR_SLOT_CONSTRAINT")?,
        partition_by: config.optional("EYRIE_PARTITION_BY")?,
        match_exprs: match_exprs(config)?,
        preemption: config.boolean("NEGOTIATOR_CONSIDER_PREEMPTION")?.then_some(preemption),
        groups,
        quotas: QuotaRules {
            oversubscribe: config.boolean("NEGOTIATOR_ALLOW_QUOTA_OVERSUBSCRIPTION")?,
            strict: config.optional("NEGOTIATOR_STRICT_ENFORCE_QUOTA")?.unwrap_or(true),
            divisions: config.integer("GROUP_QUOTA_MAX_ALLOCATION_ROUNDS")?.clamp(1, 1000) as usize,
            step: Some(config.real("GROUP_QUOTA_ROUND_ROBIN_RATE")?.max(1.0)),
            order: config.optional("GROUP_SORT_EXPR")?,
        },
        limits: limits::read(config)?,
        ignore_priorities: config.boolean("NEGOTIATOR_IGNORE_USER_PRIORITIES")?,
        depth_first: config.boolean("NEGOTIATOR_DEPTH_FIRST")?,
        live_usage,
        match_lists,
        time_per_turn: Some(period(config, "NEGOTIATOR_MAX_TIME_PER_PIESPIN")?),
        time_per_submitter: Some(period(config, "NEGOTIATOR_MAX_TIME_PER_SUBMITTER")?),
        time_per_schedd: Some(period(config, "NEGOTIATOR_MAX_TIME_PER_SCHEDD")?),
        time_per_round: Some(period(config, "NEGOTIATOR_MAX_TIME_PER_CYCLE")?),
    })
}

fn match_exprs(config: &Config) -> Result<Vec<(Name, Expr)>, BadKnob> {
    let mut exprs = Vec::new();
    for knob in config.list("NEGOTIATOR_MATCH_EXPRS")? {
        let name = Name::new(&format!("{MATCH_EXPR}{}", knob.strip_prefix(MATCH_EXPR).unwrap_or(&knob)));
        match config.optional(&knob)? {
            Some(expr) => exprs.push((name, expr)),
            None => tracing::warn!("NEGOTIATOR_MATCH_EXPRS lists {knob}, which is not set"),
        }
    }
    Ok(exprs)
}

/// A time that must not be zero.
pub(super) fn period(config: &Config, name: &str) -> Result<Duration, BadKnob> {
    let period = config.seconds(name)?;
    if period.is_zero() { Err(config.bad(name, "expected at least 1 second")) } else { Ok(period) }
}
