//! Going through the ads that a query asked for, a slice at a time.

use std::collections::VecDeque;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Name, Secrets};
use eyrie_host::{Instant, now};
use eyrie_store::{AdGroups, Projection};
use eyrie_wire::OutgoingMessage;

use crate::private_ad;
use crate::query::{self, AdHalf, QueryPart, QueryProjection};

pub(crate) const SLICE_BYTES: usize = 128 << 10;
const SLICE_TIME: Duration = Duration::from_millis(5);
/// Once a query has worked for this long, its slices become short, so that it holds up no quick one.
const LONG_QUERY: Duration = Duration::from_millis(10);
const SHORT_SLICE_TIME: Duration = Duration::from_micros(500);

pub(crate) struct QueryScan {
    query: Ad,
    parts: VecDeque<QueryPart>,
    /// The position in the first part at which to go on.
    position: usize,
    /// How many ads of that part have been sent.
    sent: usize,
    /// How many more ads may be sent in all.
    allowance: usize,
    disclosure: SecretDisclosure,
    /// The sums so far, if the query asks for those in place of the ads.
    groups: Option<AdGroups>,
    now: i64,
    pub(crate) worked: Duration,
    pub(crate) out: OutgoingMessage,
}

/// Whether the private attributes within public ads go to the reader.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SecretDisclosure {
    Send,
    Withhold,
}

impl QueryScan {
    pub(crate) fn new(
        query: Ad,
        parts: Vec<QueryPart>,
        disclosure: SecretDisclosure,
        groups: Option<AdGroups>,
        out: OutgoingMessage,
    ) -> Self {
        let parts = parts.into();
        let allowance = query::limit(&query, "LimitResults");
        let worked = Duration::ZERO;
        Self { query, parts, position: 0, sent: 0, allowance, disclosure, groups, now: now(), worked, out }
    }

    pub(crate) fn is_finished(&self) -> bool {
        self.parts.is_empty() && self.groups.is_none()
    }

    /// Writes ads until the slice is full or its time is up.
    pub(crate) fn advance(&mut self) {
        let start = Instant::now();
        let absent = Name::new("Absent");
        let time = if self.worked < LONG_QUERY { SLICE_TIME } else { SHORT_SLICE_TIME };
        while let Some(part) = self.parts.pop_front() {
            let filter = &part.filter;
            let is_private = part.half == AdHalf::Private;
            let sends_secrets = is_private || self.disclosure == SecretDisclosure::Send;
            let mut records = part.ads.prefiltered_from(self.position, &filter.prefilter);
            let is_finished = loop {
                if self.allowance == 0 || self.sent >= filter.limit {
                    break true;
                }
                let Some((next, record)) = records.next() else { break true };
                self.position = next;
                let private = if is_private { record.and_then(|record| private_ad::of(record)) } else { None };
                let shown = if is_private {
                    private.as_ref().map(|(ad, secrets)| (ad, *secrets))
                } else {
                    record.map(|record| (&record.ad, &record.secrets))
                };
                if let Some((ad, secrets)) = shown {
                    let context = EvalContext::new(self.now).my(ad);
                    if filter.constraint.as_ref().is_none_or(|constraint| constraint.eval(&context).is_true())
                        && !(filter.skip_absent && context.attribute(&absent).is_true())
                    {
                        self.write(ad, sends_secrets.then_some(secrets), &filter.columns);
                    }
                }
                if self.out.pending() >= SLICE_BYTES || start.elapsed() > time {
                    break false;
                }
            };
            drop(records);
            if !is_finished {
                self.parts.push_front(part);
                break;
            }
            self.position = 0;
            self.sent = 0;
        }
        while self.parts.is_empty() && self.out.pending() < SLICE_BYTES {
            let Some(group) = self.groups.as_mut().and_then(AdGroups::pop) else {
                self.groups = None;
                break;
            };
            self.out.int(1).ad(&group);
        }
        self.worked += start.elapsed();
    }

    fn write(&mut self, ad: &Ad, secrets: Option<&Secrets>, columns: &QueryProjection) {
        if let Some(groups) = &mut self.groups {
            return groups.add(ad, self.now);
        }
        let computed;
        let projection = match columns {
            QueryProjection::Fixed(projection) => projection,
            QueryProjection::Computed(name) => {
                let list = EvalContext::new(self.now).my(&self.query).target(ad).attribute(name);
                computed = Projection::parse(list.as_str().unwrap_or_default());
                &computed
            }
        };
        let secrets = secrets.map(|secrets| projection.of_secrets(secrets)).unwrap_or_default();
        if projection.keeps_everything() {
            ad.prefetch_all_values();
            self.out.int(1).ad_with_secrets(ad, &secrets);
        } else {
            self.out.int(1).attributes(projection.of(ad), &secrets);
        }
        self.sent += 1;
        self.allowance -= 1;
    }
}
