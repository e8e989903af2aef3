//! Reading a Dockerfile as a [`Plan`].

mod instructions;
mod lines;
#[cfg(test)]
mod tests;
mod words;

use simmer_protocol::Env;

use self::instructions::{refuse, refuse_flag};
use self::lines::{Instruction, Lines, fault};
use crate::plan::{Op, Plan, Stage, Task};
use crate::spec::MAX_STEPS;
use crate::{Invalid, check_env, expand};

const PLATFORM: &str = "linux/amd64";
const MAX_STAGES: usize = 64;
/// This limit is for all stages together.
const MAX_TASKS: usize = 4 * MAX_STEPS;
const MAX_FAULTS: usize = 20;

/// The error names every line that is wrong. Without a `target` the last stage is built.
pub fn parse(text: impl AsRef<[u8]>, given: &Env, target: Option<&str>) -> Result<Plan, Invalid> {
    check_env("build_args", given)?;
    let (mut lines, mut faults) = (Lines::new(text.as_ref())?, Vec::new());
    let mut plan = Plan { given: given.clone(), is_dockerfile: true, ..Plan::default() };
    for side in ["BUILD", "TARGET"] {
        for (name, value) in
            [("PLATFORM", PLATFORM), ("OS", "linux"), ("ARCH", "amd64"), ("VARIANT", "")]
        {
            plan.globals.insert(format!("{side}{name}"), value.into());
        }
    }
    while faults.len() < MAX_FAULTS {
        let taken = match lines.next_instruction() {
            Ok(None) => break,
            Ok(Some(it)) => take(&mut plan, &it, lines.escape)
                .map_err(|cause| fault(it.line, format!("{:.40}: {:.300}", it.name, cause.0))),
            Err(fault) => Err(fault),
        };
        faults.extend(taken.err().map(|fault| fault.0));
    }
    if !faults.is_empty() {
        return refuse(faults.join("\n"));
    }
    let count = plan.stages.len();
    plan.target = match target {
        Some(name) => plan
            .find(name, count)
            .ok_or_else(|| Invalid(format!("the Dockerfile has no stage \"{name:.100}\"")))?,
        None => count.checked_sub(1).ok_or_else(|| Invalid("the Dockerfile has no FROM".into()))?,
    };
    Ok(plan)
}

/// What an `ONBUILD` has left for the stages that start from its image.
pub fn trigger(text: &str) -> Result<Option<Task>, Invalid> {
    let mut lines = Lines::new(text.as_bytes())?;
    let Some(instruction) = lines.next_instruction()? else { return Ok(None) };
    if ["FROM", "ONBUILD"].contains(&&*instruction.name) {
        return refuse(format!("{} cannot follow ONBUILD", instruction.name));
    }
    let op = instructions::read(&instruction, lines.escape)?;
    Ok(op.map(|op| Task { title: format!("ONBUILD {}", title(&instruction)), op }))
}

/// Values of variables stay out of the log.
fn title(Instruction { name, arguments, .. }: &Instruction) -> String {
    let shown = match &**name {
        "ENV" | "ARG" => arguments.split(['=', ' ', '\t']).next().unwrap_or_default(),
        _ => arguments,
    };
    format!("{name} {shown:.300}")
}

fn take(plan: &mut Plan, instruction: &Instruction, escape: char) -> Result<(), Invalid> {
    if instruction.name == "FROM" {
        if plan.stages.len() == MAX_STAGES {
            return refuse(format!("a build may have at most {MAX_STAGES} stages"));
        }
        // Even a faulty one begins a stage, so that the lines after it are judged for themselves.
        let stage = read_from(plan, &instruction.arguments, escape);
        plan.stages.push(stage.as_ref().cloned().unwrap_or_default());
        return stage.map(drop);
    }
    let op = instructions::read(instruction, escape)?;
    let total: usize = plan.stages.iter().map(|stage| stage.tasks.len()).sum();
    match (plan.stages.last_mut(), op) {
        (None, Some(Op::Arg(declared))) => {
            for (name, default) in declared {
                let default = || default.map(|text| expand(&text, &plan.globals));
                if let Some(value) = plan.given.get(&name).cloned().map(Ok).or_else(default) {
                    plan.globals.insert(name, value?);
                }
                check_env("the arguments", &plan.globals)?;
                if plan.globals.len() > MAX_STEPS {
                    return refuse("there are too many arguments");
                }
            }
        }
        (None, _) => return refuse("only ARG may come before FROM"),
        (Some(stage), Some(_)) if stage.tasks.len() == MAX_STEPS || total == MAX_TASKS => {
            return refuse(format!("a stage may have {MAX_STEPS} steps, and a build {MAX_TASKS}"));
        }
        (Some(stage), op) => {
            let title = format!("line {}: {}", instruction.line, title(instruction));
            stage.tasks.extend(op.map(|op| Task { title, op }));
        }
    }
    Ok(())
}

fn read_from(plan: &Plan, mut text: &str, escape: char) -> Result<Stage, Invalid> {
    for (flag, value) in words::flags(&mut text, escape)? {
        let ("--platform", Some(value)) = (flag, value) else { return refuse_flag(flag) };
        let platform = expand(&value, &plan.globals)?.to_lowercase();
        let parts: Vec<_> = platform.split('/').filter(|part| *part != "linux").collect();
        if !matches!(parts[..], [] | ["amd64" | "x86_64" | "x86-64"] | ["amd64", _]) {
            return refuse(format!("sandboxes run only {PLATFORM}: leave --platform out"));
        }
    }
    let (image, name) = match &words::split(text, escape)?[..] {
        [image] => (image.clone(), None),
        [image, word, name] if word.eq_ignore_ascii_case("as") => {
            (image.clone(), Some(name.to_lowercase()))
        }
        _ => return refuse("expected an image, and perhaps AS and a name"),
    };
    if let Some(name) = name.as_ref().filter(|name| plan.find(name, plan.stages.len()).is_some()) {
        return refuse(format!("an earlier stage is named \"{name:.100}\" too"));
    }
    Ok(Stage { name, from: expand(&image, &plan.globals)?, tasks: Vec::new() })
}
