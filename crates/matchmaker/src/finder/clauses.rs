//! One ad's `Requirements`, split at `&&`, with the clauses that have refused somebody in front.
//!
//! A clause that is not true refuses on behalf of the whole. Only the whole can accept.

use eyrie_classad::{Context, Expr, Name, Scope, Side};

use crate::overlay::{Overlay, Watched};
use crate::pair::Pairs;

const MOST_CLAUSES: usize = 256;
const MOST_FOLLOWED: usize = 16;
const MOST_SUSPECTS: usize = 8;

/// Empty until the first refusal.
#[derive(Default)]
pub(super) struct Clauses<'a> {
    clauses: Vec<&'a Expr>,
    /// How many at the front have refused before. The latest comes first.
    suspects: usize,
    /// The attributes that were opened to find the clauses: `Requirements`, `START` and the like.
    followed: Vec<Name>,
}

impl<'a> Clauses<'a> {
    /// Whether a clause that has refused before refuses `target` too.
    pub(super) fn refuse_again(&mut self, pairs: &Pairs, my: &dyn Scope, target: &dyn Scope) -> bool {
        let culprit = self.clauses[..self.suspects].iter().position(|clause| self.refuses(pairs, clause, my, target));
        culprit.inspect(|&at| self.clauses[..=at].rotate_right(1)).is_some()
    }

    /// Evaluates the whole, and learns from a refusal. `my` is a view of `owner`.
    pub(super) fn accept(&mut self, pairs: &Pairs, owner: &Overlay<'a>, my: &dyn Scope, target: &dyn Scope) -> bool {
        if pairs.accepts(my, target) {
            return true;
        }
        if self.followed.is_empty() {
            self.follow(owner, &pairs.requirements);
        }
        let mut others = self.suspects..self.clauses.len();
        if let Some(at) = others.find(|&at| self.refuses(pairs, self.clauses[at], my, target)) {
            self.clauses[..=at].rotate_right(1);
            self.suspects = MOST_SUSPECTS.min(self.suspects + 1);
        }
        false
    }

    fn refuses(&self, pairs: &Pairs, clause: &Expr, my: &dyn Scope, target: &dyn Scope) -> bool {
        // Inside an attribute, that attribute is undefined. A clause that reads one from which it was cut
        // may therefore mean something else on its own.
        let my = Watched::new(my, &self.followed);
        !clause.eval(&Context::new(pairs.now).my(&my).target(target)).is_true() && !my.was_read()
    }

    fn follow(&mut self, owner: &Overlay<'a>, name: &Name) {
        self.followed.push(name.clone());
        for clause in owner.expr(name).map(Expr::conjuncts).unwrap_or_default() {
            match clause.as_reference() {
                Some((Side::My | Side::Unscoped, name)) if self.may_follow(owner, name) => self.follow(owner, name),
                _ if self.clauses.len() < MOST_CLAUSES => self.clauses.push(clause),
                _ => return,
            }
        }
    }

    fn may_follow(&self, owner: &Overlay, name: &Name) -> bool {
        self.followed.len() < MOST_FOLLOWED && !self.followed.contains(name) && owner.expr(name).is_some()
    }
}
