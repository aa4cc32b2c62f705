//! The pool of `eyrie up --demo`: glideins that come and go, a few that are refused, and a schedd whose load swings.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use eyrie_classad::Ad;
use eyrie_config::{Config, ConfigSource};
use eyrie_daemon::{DaemonClient, DialError, NetworkSettings, collectors};
use eyrie_security::SecuritySettings;
use eyrie_wire::{Address, Command};

use crate::{GlideinCatalog, GlideinLayout, SimulatedSchedd, Swarm, SwarmError, SwarmPlan};

/// What the demo adds to the manager's config. Nothing is saved, since the last demo's glideins are not coming back.
pub const DEMO_MANAGER_CONFIG: &str = "\
DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR
EYRIE_HTTP_NOTICE = This is a demo: its glideins, users and jobs are simulated.
EYRIE_SNAPSHOT_INTERVAL = 0
NEGOTIATOR_INTERVAL = 5
GROUP_NAMES = physics, biology, climate
GROUP_QUOTA_DYNAMIC_physics = 0.45
GROUP_QUOTA_DYNAMIC_biology = 0.35
GROUP_QUOTA_DYNAMIC_climate = 0.2
GROUP_ACCEPT_SURPLUS = true
";

const GROUPS: [&str; 8] = ["physics", "physics", "physics", "physics", "biology", "biology", "climate", "climate"];
/// So many glideins' connections fit within the usual limit of 1024 descriptors.
const GLIDEINS: usize = 300;
const ROUND: Duration = Duration::from_secs(5);

/// Loads the pool of `CONDOR_CONFIG` until something fails. The simulated users are of this `domain`.
pub async fn run_demo(domain: &str) -> Result<Infallible, SwarmError> {
    let config = |subsystem, overrides: &[(&str, &str)]| {
        let variables = overrides.iter().map(|(knob, value)| (format!("_CONDOR_{knob}"), value.to_string()));
        Config::load(&ConfigSource::from_process().with_variables(&Vec::from_iter(variables)), subsystem, None)
    };
    let by_token = ("SEC_CLIENT_AUTHENTICATION_METHODS", "IDTOKENS");
    let startd = config("STARTD", &[by_token])?;
    let schedd = config("SCHEDD", &[by_token])?;
    let pool = collectors(&startd, "COLLECTOR_HOST")?;
    let users = GROUPS.iter().zip(1..).map(|(group, number)| format!("{group}.simulated{number}@{domain}"));
    let users = Vec::from_iter(users);
    let catalog = Arc::new(GlideinCatalog::generated(1).for_demo(users.clone()));
    let plan = |first, glideins| SwarmPlan {
        first,
        update_interval: Some(Duration::from_secs(120)),
        job_time: Some(Duration::from_secs(200)),
        lifetime: Some(Duration::from_secs(400)),
        ..SwarmPlan::quiet(
            catalog.clone(),
            GlideinLayout::new(glideins * GlideinLayout::SLOTS_PER_GLIDEIN, glideins, first),
            pool.clone(),
        )
    };
    let swarm = |plan, config: &Config| Swarm::start(plan, SecuritySettings::read(config)?);

    let steady = swarm(plan(0, GLIDEINS * 2 / 3), &startd)?;
    steady.set_churning(true);
    let without_keys = [by_token, ("SEC_PASSWORD_DIRECTORY", "/nonexistent"), ("SEC_TOKEN_DIRECTORY", "/nonexistent")];
    let _refused = swarm(plan(9_000_000, 2), &config("STARTD", &without_keys)?)?;
    let client = DaemonClient::new(SecuritySettings::read(&schedd)?, NetworkSettings::read(&schedd)?);
    let schedd = SimulatedSchedd::start("simulated-schedd", 0, &schedd)?;
    let mut latecomers = Vec::new();
    let mut round = 0_usize;
    loop {
        if round % 2 == 1 && latecomers.len() < 20 {
            let late = swarm(plan(400_000 * (1 + latecomers.len() as u64), GLIDEINS / 60), &startd)?;
            late.set_churning(true);
            latecomers.push(late);
        }
        let load = 1.0 + (round as f64 / 6.0).sin() / 2.0;
        schedd.refill((600.0 * load) as usize, &users)?;
        // The manager may be off for a while, so a failure only skips this round.
        if let Ok(slots) = claimed_slots(&client, &pool).await {
            schedd.pretend_to_use(&slots);
            let _ = schedd.advertise(&pool[0]).await;
        }
        tokio::time::sleep(ROUND).await;
        round += 1;
    }
}

/// The simulated schedd claims nothing, so its running jobs are made from the slots that bear its users' names.
async fn claimed_slots(client: &DaemonClient, pool: &[Address]) -> Result<Vec<Ad>, DialError> {
    let mut query = Ad::builder();
    query.set_text("Requirements", "RemoteUser isnt undefined").set("Projection", "Name RemoteUser Cpus Memory");
    Ok(client.query(pool, Command::QUERY_STARTD_ADS, &query.build()).await?.into_iter().map(|(ad, _)| ad).collect())
}
