//! Evaluates each clause of `Requirements` only once for each distinct combination of the values that it reads.
//!
//! `Requirements` is split at `&&`, also inside attributes that it names, such as `START`. Splitting such an attribute
//! is called opening it. `||` stays whole, since `error || true` is an error.
//!
//! What is known of a clause is a decision tree: a node names the attribute that evaluation read next, and has a branch
//! for each value met so far. Values are numbered, and each attribute's numbers are kept by slot, so looking up a known
//! verdict touches no ad.

use eyrie_classad::{EvalContext, Expr, Name, ReferenceScope};
use eyrie_host::hash::HashMap;

use super::read_trace::{AdSide, ReadTrace};
use crate::ad_view::{AdView, ValueKey};
use crate::search::SlotSearch;

/// A `Requirements` with more clauses than this is evaluated whole.
const MAX_CLAUSES: usize = 512;
/// How deeply attributes are opened within each other.
const MAX_OPEN_DEPTH: usize = 8;
/// Beyond this and [`MAX_CELLS`] nothing more is cached. They hold one thread's cache to about 100 MB.
const MAX_NODES: usize = 1 << 20;
const MAX_CELLS: usize = 1 << 23;

/// Stands for a value whose number has not been looked up yet.
const UNREAD: u32 = 0;

/// The verdicts that one thread has cached in this round.
pub(super) struct ClauseCache<'a> {
    /// One for each attribute that has been read.
    columns: Vec<ValueColumn>,
    column_of: HashMap<Name, u32>,
    /// The sum of the lengths of the columns.
    cells: usize,
    /// Every distinct value that has been read, by its number.
    values: Vec<CachedValue<'a>>,
    value_of: HashMap<ValueKey<'a>, u32>,
    /// The nodes of all the decision trees.
    nodes: Vec<DecisionNode>,
    /// From a node and the number of the value read there, to the next node.
    branches: HashMap<(u32, u32), u32>,
    /// The root of each clause's tree, by its text, so that different `Requirements` share their common clauses.
    roots: HashMap<(AdSide, String), (&'a Expr, u32)>,
    /// For each slot, the clause that last kept a job from it. It is tried first on the next job.
    last_refusals: Vec<Option<LastRefusal<'a>>>,
    /// The clause that has refused the current pair.
    refusal: Option<LastRefusal<'a>>,
    /// The attributes that were opened to reach the current clause.
    open_path: Vec<u32>,
    /// How many more clauses the current `Requirements` may have.
    clauses_left: usize,
}

/// The numbers of one attribute's values.
struct ValueColumn {
    name: Name,
    /// Its value in each slot. Empty until the first is read, and always for an attribute that `is_live`.
    of_slots: Vec<u32>,
    /// Whether a slot's value can change during the round.
    is_live: bool,
    /// The cursor whose job was read last, and its value in that job.
    of_job: (u64, u32),
}

/// What is known of one distinct value.
#[derive(Default)]
struct CachedValue<'a> {
    expr: Option<&'a Expr>,
    /// Whether it always evaluates alike, as `random()` does not. `None` until that is first needed.
    is_repeatable: Option<bool>,
    /// Its clauses as an attribute of a job, and as one of a slot. The clause that refused last comes first.
    clauses: [Vec<CachedClause<'a>>; 2],
}

#[derive(Clone, Copy)]
struct CachedClause<'a> {
    expr: &'a Expr,
    root: u32,
    is_repeatable: bool,
    /// The column of the attribute that the clause names, if it is no more than a reference into its own ad.
    opens: Option<u32>,
}

/// A clause that has refused, and the attributes that were opened to reach it.
#[derive(Clone, Copy)]
struct LastRefusal<'a> {
    owner: AdSide,
    clause: CachedClause<'a>,
    open_path: [Option<u32>; 3],
}

#[derive(Clone, Copy)]
enum DecisionNode {
    Unknown,
    /// Evaluation next reads this column of this ad. The pair is the value met last time and the node that it led to,
    /// which nearly always saves the lookup in `branches`.
    Read(AdSide, u32, (u32, u32)),
    Verdict(bool),
}

/// One job, and one slot that has not been carved.
pub(super) struct JobSlotPair<'p, 's, 'a> {
    pub(super) search: &'p SlotSearch<'s, 'a>,
    /// The id of the cursor, which changes whenever the job does.
    pub(super) cursor: u64,
    pub(super) slot: usize,
}

impl<'a> ClauseCache<'a> {
    pub(super) fn new() -> Self {
        Self {
            columns: Vec::new(),
            column_of: HashMap::default(),
            cells: 0,
            values: vec![CachedValue::default()],
            value_of: HashMap::default(),
            nodes: Vec::new(),
            branches: HashMap::default(),
            roots: HashMap::default(),
            last_refusals: Vec::new(),
            refusal: None,
            open_path: Vec::new(),
            clauses_left: 0,
        }
    }

    /// Whether the `Requirements` of each hold for the other. It gives the same answer as [`SlotSearch::agree`].
    pub(super) fn requirements_match(&mut self, pair: &JobSlotPair<'_, '_, 'a>) -> bool {
        let search = pair.search;
        let requirements = self.column(pair, &search.constants.requirements);
        self.last_refusals.resize(search.state.slot_states.len(), None);
        self.refusal = None;
        let agrees = !self.refuses_again(pair, requirements)
            && [AdSide::Job, AdSide::Slot].into_iter().all(|owner| {
                self.clauses_left = MAX_CLAUSES;
                self.open(pair, owner, requirements).unwrap_or_else(|| {
                    let (my, target) = pair.views(owner);
                    search.accepts(&my, &target)
                })
            });
        if self.refusal.is_some() {
            self.last_refusals[pair.slot] = self.refusal;
        }
        agrees
    }

    /// Whether the clause that last kept this slot from a job keeps it from this one.
    fn refuses_again(&mut self, pair: &JobSlotPair<'_, '_, 'a>, requirements: u32) -> bool {
        let Some(LastRefusal { owner, clause, open_path }) = self.last_refusals[pair.slot] else { return false };
        if owner == AdSide::Job {
            let value = self.value(pair, owner, requirements) as usize;
            if !self.values[value].clauses[owner as usize].iter().any(|own| own.root == clause.root) {
                return false;
            }
        }
        self.open_path.extend(open_path.into_iter().flatten());
        let verdict = self.verdict_of(pair, owner, clause);
        self.open_path.clear();
        verdict == Some(false)
    }

    /// Whether an attribute is true. `None` if its clauses cannot tell.
    fn open(&mut self, pair: &JobSlotPair<'_, '_, 'a>, owner: AdSide, column: u32) -> Option<bool> {
        let value = self.value(pair, owner, column) as usize;
        if self.values[value].clauses[owner as usize].is_empty() {
            self.values[value].clauses[owner as usize] = self.split(pair, owner, self.values[value].expr?)?;
        }
        let count = self.values[value].clauses[owner as usize].len();
        self.clauses_left = self.clauses_left.checked_sub(count)?;
        self.open_path.push(column);
        let mut verdicts = (0..count).map(|at| {
            let clause: CachedClause = self.values[value].clauses[owner as usize][at];
            let verdict = match clause.opens.filter(|&inner| self.may_open(pair, owner, inner)) {
                Some(inner) => self.open(pair, owner, inner),
                None => self.try_clause(pair, owner, clause),
            };
            (at, verdict)
        });
        let stop = verdicts.find(|(_, verdict)| *verdict != Some(true));
        self.open_path.pop();
        let Some((at, verdict)) = stop else { return Some(true) };
        self.values[value].clauses[owner as usize][..=at].rotate_right(1);
        verdict
    }

    /// Tests a clause, and remembers it for this slot if it refuses.
    fn try_clause(&mut self, pair: &JobSlotPair<'_, '_, 'a>, owner: AdSide, clause: CachedClause<'a>) -> Option<bool> {
        let verdict = self.verdict_of(pair, owner, clause);
        // The next job may reach the same clause by another path, or not at all, so a job's clause is remembered only
        // if it stands in `Requirements` itself.
        let deepest = if owner == AdSide::Job { 1 } else { 3 };
        if verdict == Some(false) && self.open_path.len() <= deepest {
            let open_path = [0, 1, 2].map(|depth| self.open_path.get(depth).copied());
            self.refusal = Some(LastRefusal { owner, clause, open_path });
        }
        verdict
    }

    fn may_open(&mut self, pair: &JobSlotPair<'_, '_, 'a>, owner: AdSide, column: u32) -> bool {
        let value = self.value(pair, owner, column) as usize;
        self.values[value].expr.is_some() && self.open_path.len() < MAX_OPEN_DEPTH && !self.open_path.contains(&column)
    }

    fn split(
        &mut self,
        pair: &JobSlotPair<'_, '_, 'a>,
        owner: AdSide,
        whole: &'a Expr,
    ) -> Option<Vec<CachedClause<'a>>> {
        let conjuncts = whole.conjuncts();
        if conjuncts.len() > MAX_CLAUSES || self.is_full() {
            return None;
        }
        let clause = |expr: &'a Expr| {
            let next = self.nodes.len() as u32;
            let (first, root) = *self.roots.entry((owner, expr.to_string())).or_insert((expr, next));
            // Two numbers can print alike.
            let root = if first == expr { root } else { next };
            if root == next {
                self.nodes.push(DecisionNode::Unknown);
            }
            let own = expr.as_reference().filter(|(side, _)| *side != ReferenceScope::Target);
            let opens = own.map(|(_, name)| self.column(pair, name));
            CachedClause { expr, root, is_repeatable: expr.is_repeatable(), opens }
        };
        Some(conjuncts.into_iter().map(clause).collect())
    }

    /// The verdict of one clause, from its tree if possible and else by evaluating it.
    ///
    /// `None` if the clause reads an attribute that was opened to reach it. Inside an attribute, that attribute is
    /// undefined, so such a clause may mean something else on its own.
    fn verdict_of(&mut self, pair: &JobSlotPair<'_, '_, 'a>, owner: AdSide, clause: CachedClause<'a>) -> Option<bool> {
        let mut node = clause.root;
        loop {
            match self.nodes[node as usize] {
                DecisionNode::Verdict(verdict) => return Some(verdict),
                DecisionNode::Read(side, column, _) if side == owner && self.open_path.contains(&column) => {
                    return None;
                }
                DecisionNode::Read(side, column, mut last) => {
                    let value = self.value(pair, side, column);
                    if last.0 != value {
                        let Some(&next) = self.branches.get(&(node, value)) else { break };
                        last = (value, next);
                        self.nodes[node as usize] = DecisionNode::Read(side, column, last);
                    }
                    node = last.1;
                }
                DecisionNode::Unknown => break,
            }
        }
        let trace = ReadTrace::new();
        let (job, slot) = pair.views(AdSide::Job);
        let job = trace.of(AdSide::Job, &job);
        let slot = trace.of(AdSide::Slot, &slot);
        let (my, target) = if owner == AdSide::Job { (&job, &slot) } else { (&slot, &job) };
        let verdict =
            clause.expr.eval(&EvalContext::new(pair.search.constants.round.now).my(my).target(target)).is_true();

        let reads = trace.into_reads()?;
        let is_open = |name: &Name| self.open_path.iter().any(|&column| self.columns[column as usize].name == *name);
        if reads.iter().any(|(side, name)| *side == owner && is_open(name)) {
            return None;
        }
        if clause.is_repeatable && !self.is_full() {
            self.learn(pair, clause.root, &reads, verdict);
        }
        Some(verdict)
    }

    /// Adds to the tree at `node` the path of an evaluation that made these `reads`.
    fn learn(&mut self, pair: &JobSlotPair<'_, '_, 'a>, mut node: u32, reads: &[(AdSide, Name)], verdict: bool) {
        for (side, name) in reads {
            let column = self.column(pair, name);
            let value = self.value(pair, *side, column);
            let CachedValue { expr, is_repeatable, .. } = &mut self.values[value as usize];
            if !*is_repeatable.get_or_insert_with(|| expr.is_none_or(Expr::is_repeatable)) {
                return;
            }
            self.nodes[node as usize] = DecisionNode::Read(*side, column, (UNREAD, 0));
            node = *self.branches.entry((node, value)).or_insert_with(|| {
                self.nodes.push(DecisionNode::Unknown);
                self.nodes.len() as u32 - 1
            });
        }
        self.nodes[node as usize] = DecisionNode::Verdict(verdict);
    }

    fn is_full(&self) -> bool {
        self.nodes.len().max(self.values.len()) >= MAX_NODES
    }

    fn column(&mut self, pair: &JobSlotPair, name: &Name) -> u32 {
        if let Some(&column) = self.column_of.get(name) {
            return column;
        }
        let is_live = pair.search.constants.slot_attributes.is_live(name);
        self.columns.push(ValueColumn { name: name.clone(), of_slots: Vec::new(), is_live, of_job: (0, UNREAD) });
        self.column_of.insert(name.clone(), self.columns.len() as u32 - 1);
        self.columns.len() as u32 - 1
    }

    /// The number of an attribute's value in the job or the slot.
    #[inline]
    fn value(&mut self, pair: &JobSlotPair<'_, '_, 'a>, side: AdSide, column: u32) -> u32 {
        let ValueColumn { of_slots, of_job, .. } = &self.columns[column as usize];
        let known = match side {
            AdSide::Job if of_job.0 == pair.cursor => of_job.1,
            AdSide::Job => UNREAD,
            AdSide::Slot => of_slots.get(pair.slot).copied().unwrap_or(UNREAD),
        };
        if known == UNREAD { self.read(pair, side, column) } else { known }
    }

    #[inline(never)]
    fn read(&mut self, pair: &JobSlotPair<'_, '_, 'a>, side: AdSide, column: u32) -> u32 {
        let column = &mut self.columns[column as usize];
        let slots = pair.search.state.slot_states.len();
        let (key, expr) = pair.views(side).0.key(&column.name);
        let value = *self.value_of.entry(key).or_insert_with(|| {
            self.values.push(CachedValue { expr, ..CachedValue::default() });
            self.values.len() as u32 - 1
        });
        if side == AdSide::Job {
            column.of_job = (pair.cursor, value);
            return value;
        }
        if column.of_slots.is_empty() && !column.is_live && self.cells + slots <= MAX_CELLS {
            column.of_slots = vec![UNREAD; slots];
            self.cells += slots;
        }
        if let Some(cell) = column.of_slots.get_mut(pair.slot) {
            *cell = value;
        }
        value
    }
}

impl<'a> JobSlotPair<'_, '_, 'a> {
    /// The two ads as `MY` and `TARGET`, where `MY` is the `owner`.
    fn views(&self, owner: AdSide) -> (AdView<'a>, AdView<'a>) {
        let job = self.search.job;
        let slot = self.search.slot(self.slot);
        if owner == AdSide::Job { (job, slot) } else { (slot, job) }
    }
}
