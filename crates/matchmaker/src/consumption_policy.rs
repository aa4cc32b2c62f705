//! Consumption policies. A partitionable slot says how much of each resource a job takes, so the negotiator can give it
//! to several jobs in one round.

use eyrie_classad::{Ad, AdBuilder, Binding, EvalContext, EvalScope, Name, Value};

use crate::ad_view::AdView;

const MAX_RESOURCES: usize = 64;

/// The resources of a partitionable slot, each with its `Consumption` expression.
pub(crate) struct ConsumptionPolicy(Vec<ConsumedResource>);

/// The attribute names that concern one resource, such as `Cpus`, `RequestCpus` and `ConsumptionCpus`.
struct ConsumedResource {
    name: Name,
    request: Name,
    /// The schedd's correction of the request.
    corrected: Name,
    consumption: Name,
}

/// A job as the slot's `Requirements` see it: its requests are replaced by what it would consume.
pub(crate) struct AmendedJob<'s> {
    job: &'s AdView<'s>,
    requests: Vec<(&'s Name, f64)>,
}

impl ConsumptionPolicy {
    /// `None` unless the slot has a policy for every one of its resources.
    pub(crate) fn of(slot: &Ad) -> Option<Self> {
        let listed = slot.string("MachineResources")?;
        let resource = |name: &str| {
            let consumption = slot.attribute(&format!("Consumption{name}"))?.name().clone();
            let request = Name::new(&format!("Request{name}"));
            let corrected = Name::new(&format!("_condor_Request{name}"));
            Some(ConsumedResource { name: Name::new(name), request, corrected, consumption })
        };
        resources(&listed).map(resource).collect::<Option<_>>().map(Self)
    }

    /// How much of each resource the job would take. `None` if that is more than the slot has, or nothing at all.
    pub(crate) fn consumption(&self, job: &AdView, slot: &AdView, now: i64) -> Option<Vec<f64>> {
        let amount = |resource: &ConsumedResource| {
            let corrected = EvalContext::new(now).my(job).attribute(&resource.corrected).as_real();
            let request = corrected.or_else(|| job.binding(&resource.request).is_none().then_some(0.0));
            let job = AmendedJob { job, requests: Vec::from_iter(request.map(|amount| (&resource.request, amount))) };
            let amount = EvalContext::new(now).my(slot).target(&job).attribute(&resource.consumption).as_real()?;
            (0.0..=slot.ad.real(resource.name.as_str())?).contains(&amount).then_some(amount)
        };
        let amounts: Vec<_> = self.0.iter().map(amount).collect::<Option<_>>()?;
        amounts.iter().any(|&amount| amount > 0.0).then_some(amounts)
    }

    /// The job, asking for just what it would take.
    pub(crate) fn amend<'s>(&'s self, job: &'s AdView, amounts: &[f64]) -> AmendedJob<'s> {
        let requests = self.0.iter().zip(amounts).map(|(resource, &amount)| (&resource.request, amount));
        AmendedJob { job, requests: requests.filter(|(name, _)| job.binding(name).is_some()).collect() }
    }

    /// The slot's ad after `amounts` have been taken from it.
    pub(crate) fn leftover(&self, slot: &Ad, amounts: &[f64]) -> Ad {
        let mut rest = slot.edit();
        for (resource, amount) in self.0.iter().zip(amounts) {
            adjust(&mut rest, slot, resource.name.as_str(), -amount);
        }
        rest.build()
    }
}

/// The names in a slot's `MachineResources` that can be shared out.
pub(crate) fn resources(listed: &str) -> impl Iterator<Item = &str> {
    let names = listed.split([' ', ',']).filter(|name| !name.is_empty() && !name.eq_ignore_ascii_case("swap"));
    names.take(MAX_RESOURCES)
}

/// Sets a resource in `changed` to the slot's amount plus `by`, unless the slot lacks that resource.
pub(crate) fn adjust(changed: &mut AdBuilder, slot: &Ad, resource: &str, by: f64) {
    if let Some(amount) = slot.real(resource) {
        changed.set(resource, number(amount + by));
    }
}

/// A whole amount stays an integer, as the startd advertises it.
fn number(amount: f64) -> Value<'static> {
    if amount.fract() == 0.0 { Value::Int(amount as i64) } else { Value::Real(amount) }
}

impl EvalScope for AmendedJob<'_> {
    fn lookup(&self, name: &Name) -> Option<Binding<'_>> {
        let amended = self.requests.iter().find(|(request, _)| *request == name);
        amended.map(|(_, amount)| Binding::Value(number(*amount))).or_else(|| self.job.binding(name))
    }

    fn names(&self) -> Vec<Name> {
        self.job.names()
    }
}
