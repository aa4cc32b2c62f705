//! What one job and one slot make of each other.

use std::cmp::Ordering;

use eyrie_classad::{Ad, Binding, Context, Expr, Name, Scope, Value};

use crate::overlay::Overlay;
use crate::{Account, Policy, Round};

pub(crate) struct Pairs<'a> {
    pub(crate) now: i64,
    pub(crate) slots: Vec<Overlay<'a>>,
    pub(crate) requirements: Name,
    /// The one attribute whose value changes from match to match.
    pub(crate) usage: Name,
    policy: &'a Policy,
    rank: Name,
    priorities: [Name; 2],
    without_groups: [(Name, Binding<'a>); 2],
}

/// The pre-job rank, the job's rank and the post-job rank, in the order in which they count.
#[derive(Clone, Copy)]
pub(crate) struct Ranks([f64; 3]);

impl<'a> Pairs<'a> {
    pub(crate) fn new(round: &'a Round) -> Self {
        let [requirements, substitute, weight, match_count] =
            ["Requirements", "NegotiatorRequirements", "SlotWeight", "MachineMatchCount"].map(Name::new);
        let view = |ad: &'a Ad| {
            let mut written = vec![(match_count.clone(), Binding::Value(Value::Int(0)))];
            written.extend(ad.lookup(&substitute).map(|binding| (requirements.clone(), binding)));
            let stand_in = round.policy.slot_weight.as_ref().filter(|_| ad.get(&weight).is_none());
            written.extend(stand_in.map(|expr| (weight.clone(), Binding::Expr(expr))));
            Overlay { ad, written }
        };
        Self {
            now: round.now,
            slots: round.slots.iter().map(|slot| view(&slot.ad)).collect(),
            requirements,
            usage: Name::new("SubmitterUserResourcesInUse"),
            policy: &round.policy,
            rank: Name::new("Rank"),
            priorities: ["SubmitterUserPrio", "SubmittorPrio"].map(Name::new),
            without_groups: [
                (Name::new("SubmitterNegotiatingGroup"), Binding::Value("<none>".into())),
                (Name::new("SubmitterAutoregroup"), Binding::Value(false.into())),
            ],
        }
    }

    /// A request as slots and ranks see it.
    pub(crate) fn job(&self, ad: &'a Ad, account: Account) -> Overlay<'a> {
        let mut written = self.without_groups.to_vec();
        written.push((self.usage.clone(), Binding::Value(account.usage.into())));
        written.extend(self.priorities.iter().map(|name| (name.clone(), Binding::Value(account.priority.into()))));
        Overlay { ad, written }
    }

    /// Whether the `Requirements` of `my` hold for `target`.
    pub(crate) fn accepts(&self, my: &dyn Scope, target: &dyn Scope) -> bool {
        Context::new(self.now).my(my).target(target).attribute(&self.requirements).is_true()
    }

    pub(crate) fn ranks(&self, job: &dyn Scope, slot: usize) -> Ranks {
        let slot = &self.slots[slot];
        let of_pool = |rank: &Option<Expr>| {
            let value =
                rank.as_ref().and_then(|rank| rank.eval(&Context::new(self.now).my(slot).target(job)).as_real());
            // Stock keeps these in single precision, which decides what counts as a tie.
            value.map_or(f64::MIN, |value| f64::from(value as f32))
        };
        let of_job = Context::new(self.now).my(job).target(slot).attribute(&self.rank).as_real().unwrap_or(0.0);
        let ranks = [of_pool(&self.policy.pre_job_rank), of_job, of_pool(&self.policy.post_job_rank)];
        Ranks(ranks.map(|rank| if rank.is_nan() { f64::MIN } else { rank }))
    }
}

impl Ranks {
    pub(crate) fn best_first(&self, other: &Self) -> Ordering {
        // No rank is NaN, so the order is total.
        other.0.partial_cmp(&self.0).unwrap_or(Ordering::Equal)
    }
}
