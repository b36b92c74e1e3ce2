//! Runs cases on targets, one target after another, so that none is timed while another has the cores.

mod ask;
mod report;

use std::cell::RefCell;
use std::sync::Arc;

use api::Client;
use control::Kernels;
use fleet::{CloneOptions, Fleet, VmClone};
use futures_util::future::join_all;
use gateway::Gateway;
use home::{Destination, Settings, Target};
use terminal::{Progress, printable};

use crate::Case;
use ask::{Answer, ask};
pub use report::{Report, verdict};

#[derive(Debug)]
pub struct RunOptions {
    /// The targets as the user named them, which is what a script will look for in the reports.
    pub words: Vec<String>,
    /// The settings of the targets that are plain models.
    pub settings: Settings,
    pub max_parallel: usize,
    /// The longest answer, for cases with no `max_tokens` of their own.
    pub max_tokens: u32,
}

/// Downloads and builds what the targets lack, and returns a report for each.
pub async fn run<'a>(
    gateway: &Gateway,
    cases: &'a [Case],
    options: &'a RunOptions,
) -> Result<Vec<Report<'a>>, fleet::Error> {
    let most = options.max_parallel.min(cases.len());
    let (fleet, words, settings) = (
        Arc::clone(gateway.fleet()),
        options.words.clone(),
        options.settings.clone(),
    );
    let (destinations, clones) =
        vmm::blocking(move || prepare(&fleet, &words, &settings, most)).await?;
    let mut reports = Vec::new();
    for (word, destination) in options.words.iter().zip(&destinations) {
        let is_local = matches!(destination, Destination::Vm(_));
        let started = match destination {
            Destination::Vm(target) => start_clones(gateway.fleet(), target, clones).await,
            Destination::Remote(_) => Ok(Vec::new()),
        };
        let (parallel, answers) = match started {
            Ok(clones) => {
                let models = match is_local {
                    true => clones.iter().map(VmClone::id).collect(),
                    false => vec![destination.name().into(); most],
                };
                let progress = Progress::steps(word, cases.len() as u64);
                let answers = ask_all(
                    gateway.client(),
                    &models,
                    is_local,
                    cases,
                    options,
                    progress,
                );
                (models.len(), answers.await)
            }
            // The other targets' results are still worth having.
            Err(error) => (0, cases.iter().map(|_| Answer::failed(&error)).collect()),
        };
        reports.push(Report::new(word, is_local, parallel, cases, &answers));
    }
    Ok(reports)
}

/// Also returns how many clones each VM gets. Clones share the cores, so timings compare only if every
/// target has as many.
fn prepare(
    fleet: &Fleet,
    words: &[String],
    settings: &Settings,
    most: usize,
) -> Result<(Vec<Destination>, usize), fleet::Error> {
    let destinations = vmm::prepare(fleet.home(), words, settings)?;
    let targets = Vec::from_iter(destinations.iter().cloned().filter_map(Destination::target));
    if *settings != Settings::default() && targets.iter().all(|target| target.record.is_some()) {
        tracing::warn!("VM settings apply only to models, and no target is one");
    }
    let clones =
        (targets.iter()).try_fold(most, |clones, target| fleet.clones_that_fit(target, clones))?;
    Ok((destinations, clones))
}

async fn start_clones(
    fleet: &Arc<Fleet>,
    target: &Target,
    wanted: usize,
) -> Result<Vec<VmClone>, fleet::Error> {
    let mut target = target.clone();
    // With the engine's kernels, an answer would otherwise depend on how many other clones were busy.
    let each = target.settings.threads() / u16::try_from(wanted).unwrap_or(u16::MAX);
    if target.settings.cpu_kernels() == Kernels::Engine {
        target.settings.threads.get_or_insert(each.max(1));
    }
    // No case uses an earlier one's prompt.
    target.settings.prompt_cache = Some(0);
    let (its_fleet, its_target) = (Arc::clone(fleet), target.clone());
    let capacity = vmm::blocking(move || its_fleet.clone_capacity(&its_target, wanted));
    let options = CloneOptions {
        capacity: capacity.await.ok(),
        ..CloneOptions::default()
    };
    let start = async || {
        let clone = fleet.add_clone(&target, options.clone());
        clone.ready().await.map(|()| clone)
    };
    // The first boot leaves a snapshot, which the others resume from.
    let (mut clones, mut refusal) = (vec![start().await?], None);
    for further in join_all((1..wanted).map(|_| start())).await {
        clones.extend(further.map_err(|error| refusal = Some(error)));
    }
    if let Some(error) = refusal {
        let (count, cause) = (clones.len(), printable(error.to_string()));
        tracing::info!("Going on with {count} of {wanted} clones: {cause}");
    }
    Ok(clones)
}

/// Gives each of `models` one case at a time. The answers are in the order of the cases.
async fn ask_all(
    client: &Client,
    models: &[String],
    is_local: bool,
    cases: &[Case],
    options: &RunOptions,
    progress: Progress,
) -> Vec<Answer> {
    let queue = RefCell::new(cases.iter().enumerate());
    let (next, progress) = (|| queue.borrow_mut().next(), RefCell::new(progress));
    let work = async |model: &String| {
        let mut answers = Vec::new();
        while let Some((index, case)) = next() {
            answers.push((
                index,
                ask(client, model, is_local, case, options.max_tokens).await,
            ));
            progress.borrow_mut().advance(1);
        }
        answers
    };
    let answers = join_all(models.iter().map(&work)).await;
    let mut answers: Vec<_> = answers.into_iter().flatten().collect();
    answers.sort_by_key(|&(index, _)| index);
    answers.into_iter().map(|(_, answer)| answer).collect()
}
