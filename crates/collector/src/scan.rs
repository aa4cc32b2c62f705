//! Going through the ads that a query asked for, a slice at a time.

use std::collections::VecDeque;
use std::time::Duration;

use eyrie_classad::{Ad, EvalContext, Name, Secrets};
use eyrie_host::{Instant, now};
use eyrie_store::{AdGroups, AdRecord, Projection};
use eyrie_wire::OutgoingMessage;

use crate::query::{self, QueryPart, QueryProjection};
use crate::update::INHERITED;

pub(crate) const SLICE_BYTES: usize = 128 << 10;
const SLICE_TIME: Duration = Duration::from_millis(5);
/// A query that has had this much is a long one, and its slices are short, so that it holds up no short one.
const LONG_QUERY: Duration = Duration::from_millis(10);
const SHORT_SLICE_TIME: Duration = Duration::from_micros(500);

pub(crate) struct QueryScan {
    query: Ad,
    parts: VecDeque<QueryPart>,
    /// Where in the first part to go on, and how many of its ads have been sent.
    position: usize,
    sent: usize,
    /// How many more may be sent in all.
    allowance: usize,
    with_secrets: bool,
    /// If the query asks for sums in place of the ads.
    groups: Option<AdGroups>,
    now: i64,
    pub(crate) worked: Duration,
    pub(crate) out: OutgoingMessage,
}

impl QueryScan {
    pub(crate) fn new(
        query: Ad,
        parts: Vec<QueryPart>,
        with_secrets: bool,
        groups: Option<AdGroups>,
        out: OutgoingMessage,
    ) -> Self {
        let parts = parts.into();
        let allowance = query::limit(&query, "LimitResults");
        let worked = Duration::ZERO;
        Self { query, parts, position: 0, sent: 0, allowance, with_secrets, groups, now: now(), worked, out }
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
            let mut records = part.ads.sift(self.position, &filter.prefilter);
            let is_finished = loop {
                let Some((next, record)) = records.next().filter(|_| self.allowance > 0 && self.sent < filter.limit)
                else {
                    break true;
                };
                self.position = next;
                let private = record.filter(|_| part.private).and_then(|record| private_ad(record));
                let shown = if part.private {
                    private.as_ref().map(|(ad, secrets)| (ad, *secrets))
                } else {
                    record.map(|record| (&record.ad, &record.secrets))
                };
                if let Some((ad, secrets)) = shown {
                    let context = EvalContext::new(self.now).my(ad);
                    if filter.constraint.as_ref().is_none_or(|constraint| constraint.eval(&context).is_true())
                        && !(filter.skip_absent && context.attribute(&absent).is_true())
                    {
                        self.write(ad, Some(secrets).filter(|_| part.private || self.with_secrets), &filter.columns);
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
            (self.position, self.sent) = (0, 0);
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
            ad.warm_whole();
            self.out.int(1).ad_with_secrets(ad, &secrets);
        } else {
            self.out.int(1).attributes(projection.of(ad), &secrets);
        }
        (self.sent, self.allowance) = (self.sent + 1, self.allowance - 1);
    }
}

/// A negotiator joins private ads to slots by name and address.
pub(crate) fn private_ad(record: &AdRecord) -> Option<(Ad, &Secrets)> {
    let private = record.private.as_ref()?;
    let mut ad = private.rest.as_ref().map_or_else(Ad::builder, Ad::edit);
    for attribute in INHERITED.iter().filter_map(|name| record.ad.attribute(name)) {
        ad.copy(attribute.name().as_str(), attribute);
    }
    Some((ad.build(), &private.secrets))
}
