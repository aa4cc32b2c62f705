//! Emptying the machine on an administrator's request.

use eyrie_classad::{Context, Expr};

use super::Machine;
use crate::order::{Cause, Eviction, Pace, code};
use crate::slot::Claim;

pub(crate) struct Drain {
    pub(crate) id: String,
    pub(crate) reason: String,
    pub(crate) pace: Pace,
    /// What stands for `START` meanwhile. Jobs that it lets in are evicted once the others have left.
    pub(crate) start: Option<Expr>,
    pub(crate) afterwards: Afterwards,
    pub(crate) began: i64,
    /// Whether any claim from before is left.
    pub(crate) is_waiting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Afterwards {
    Stay,
    Resume,
    Exit,
    Restart,
    Reconfigure,
}

impl Machine {
    /// `check` must be true of every slot. The error says why not.
    pub(crate) fn begin_drain(&mut self, drain: Drain, check: Option<&Expr>) -> Result<(), String> {
        if let Some(other) = &self.drain {
            return Err(format!("it is draining already, under the request id {}; cancel that first", other.id));
        }
        let fails =
            |id: &&_| check.is_some_and(|check| !check.eval(&Context::modest(self.now).my(&self.ad(**id))).is_true());
        if let Some(id) = self.slots.keys().find(fails) {
            return Err(format!("the check is not true of {id}"));
        }
        self.slots
            .values_mut()
            .filter_map(|slot| slot.claim.as_mut())
            .for_each(|claim| claim.began_while_draining = false);
        self.drain = Some(drain);
        self.review_all(false);
        self.touch_all();
        Ok(())
    }

    /// An empty id stands for any.
    pub(crate) fn cancel_drain(&mut self, id: &str) -> Result<(), String> {
        if !id.is_empty() && self.drain.as_ref().is_none_or(|drain| drain.id != id) {
            return Err("it has no request to drain with that id".into());
        }
        self.drain = None;
        self.review_all(false);
        self.touch_all();
        Ok(())
    }

    /// Gives what is to follow, once the machine is empty.
    pub(crate) fn review_drain(&mut self) -> Option<Afterwards> {
        let mut claims = self.slots.values().filter_map(|slot| slot.claim.as_ref());
        let drain = self.drain.as_mut()?;
        if drain.is_waiting && claims.all(|claim| claim.began_while_draining) {
            (drain.is_waiting, drain.start) = (false, None);
            self.review_all(false);
            self.touch_all();
        }
        let afterwards = self.drain.as_ref().filter(|_| self.is_vacant())?.afterwards;
        if matches!(afterwards, Afterwards::Resume | Afterwards::Reconfigure) {
            self.cancel_drain("").ok()?;
        }
        Some(afterwards)
    }

    pub(super) fn drain_eviction(&self, claim: &Claim) -> Option<Eviction> {
        let drain = self.drain.as_ref().filter(|drain| !(claim.began_while_draining && drain.is_waiting))?;
        let pace = if claim.began_while_draining { drain.pace.max(Pace::Quick) } else { drain.pace };
        Some(Cause::new(code::DRAINING, format!("The machine is draining: {}", drain.reason)).at(pace))
    }
}
