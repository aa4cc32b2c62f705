//! Answers for `condor_config_val`.

use eyrie_config::Config;
use eyrie_wire::{Command, OutgoingMessage, VERSION};
use pcre2::bytes::RegexBuilder;

use crate::request::{AfterCommand, CommandError, CommandRequest};

const MAX_QUESTION: usize = 1000;

/// `DC_CONFIG_VAL`: a knob's name in; its value and where that comes from out. A name that starts with `?`
/// asks for a list. `CONFIG_VAL` is the older form, which gives the value alone.
pub(crate) async fn answer(mut request: CommandRequest, config: Config) -> Result<AfterCommand, CommandError> {
    let name = request.receive().await?.string()?;
    let command = request.command();
    if name.len() > MAX_QUESTION {
        return Err(CommandError::Refused(format!("the knob's name is longer than {MAX_QUESTION} bytes")));
    }
    let stream = request.stream()?;
    let mut reply = stream.message();
    let write = move || {
        match name.strip_prefix('?') {
            _ if command == Command::CONFIG_VAL => {
                reply.string(value(&config, &name).as_deref().unwrap_or("Not defined"));
            }
            Some(question) => list(&config, question, &mut reply),
            None => describe(&config, &name, &mut reply),
        }
        reply
    };
    let mut reply =
        eyrie_host::spawn_blocking(write).await.map_err(|error| CommandError::Refused(error.to_string()))?;
    stream.send(&mut reply).await?;
    Ok(AfterCommand::Close)
}

fn value(config: &Config, name: &str) -> Option<String> {
    config.lenient(name).ok()?.value
}

/// Writes the knob's value, its line, where that line is, its default and its count of uses.
fn describe(config: &Config, name: &str, reply: &mut OutgoingMessage) {
    let Some(setting) = config.explain(name) else {
        reply.null_string();
        return;
    };
    reply.string(&value(config, name).unwrap_or_default());
    reply.string(&format!("{} = {}", setting.name.to_uppercase(), setting.raw)).string(&setting.origin.to_string());
    match &setting.default {
        Some(default) => reply.string(default),
        None => reply.null_string(),
    };
    // A stock daemon counts the uses of each knob. Eyrie does not.
    reply.string("0");
}

/// Answers `?names:PATTERN` with the names of the matching knobs.
fn list(config: &Config, question: &str, reply: &mut OutgoingMessage) {
    let (what, pattern) = question.split_once(':').unwrap_or((question, ""));
    if what != "names" {
        reply.string(&format!("!error:unsup:1: '?{what}' is not supported"));
        return;
    }
    if pattern.starts_with(".*|.summary") {
        return summarize(config, reply);
    }
    // The limit keeps a pattern that backtracks without end from taking long over each name.
    let pattern = match RegexBuilder::new().caseless(true).build(&format!("(*LIMIT_MATCH=10000){pattern}")) {
        Ok(pattern) => pattern,
        Err(error) => {
            reply.string(&format!("!error:regex:0: {error}"));
            return;
        }
    };
    let mut names = config.names().into_iter().filter(|name| pattern.is_match(name.as_bytes()).unwrap_or(false));
    // An empty list is written as one empty name.
    reply.string(&names.next().unwrap_or_default());
    for name in names {
        reply.string(&name);
    }
}

/// The knobs that differ from their defaults, each run of them under a line that names its file.
fn summarize(config: &Config, reply: &mut OutgoingMessage) {
    reply.string(&format!("#{} {VERSION}", config.local_name().unwrap_or(config.subsystem())));
    let changed = config.names().into_iter().filter(|name| config.is_set(name)).filter_map(|name| {
        let setting = config.explain(&name).filter(|setting| setting.default.as_ref() != Some(&setting.raw))?;
        Some((setting.origin.to_string().split(", line ").next()?.to_string(), name))
    });
    let mut changed: Vec<_> = changed.collect();
    changed.sort();
    for run in changed.chunk_by(|(file, _), (next_file, _)| file == next_file) {
        let (file, _) = &run[0];
        reply.string(&format!("#{file}"));
        for (_, name) in run {
            reply.string(name);
        }
    }
}
