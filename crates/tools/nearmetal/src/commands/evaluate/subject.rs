//! What each TARGET stands for, and how many of its cases run at once.

use anyhow::Result;
use gateway::remote::Remotes;
use machine::drivers::lume;
use machine::fit::Needs;
use machine::{DriverKind, Home, Settings, Target};
use plan::Room;
use plan::units::show;

use crate::commands::warn_of_missing_protections;

#[derive(Debug)]
pub struct Subject {
    /// As the user gave it, which is what a script will look for in the report.
    pub word: String,
    pub kind: Kind,
    pub parallel: usize,
}

#[derive(Debug)]
pub enum Kind {
    Vm(Box<Target>),
    Remote { name: String },
}

/// Builds and downloads whatever the targets lack. It blocks.
pub fn find(
    home: &Home,
    words: Vec<String>,
    settings: &Settings,
    most: usize,
) -> Result<Vec<Subject>> {
    let (mut known, mut models) = (Vec::new(), Vec::new());
    for word in &words {
        let kind = match home.named(word)? {
            Some(target) => {
                home.prepare(&[], &target.settings)?;
                Some(Kind::Vm(Box::new(target)))
            }
            None => (Remotes::new(&home.dir).get(word)?)
                .map(|remote| Kind::Remote { name: remote.name }),
        };
        if kind.is_none() {
            models.push(word.clone());
        }
        known.push(kind);
    }
    // Remotes alone need no engine and no QEMU.
    if !(known.iter()).all(|kind| matches!(kind, Some(Kind::Remote { .. }))) {
        warn_of_missing_protections();
    }
    let mut models = if models.is_empty() {
        if *settings != Settings::default() {
            tracing::warn!("VM settings apply only to models, and no target is one");
        }
        Vec::new().into_iter()
    } else {
        home.prepare(&models, settings)?.into_iter()
    };
    let mut next_model = || {
        let model = models.next().expect("there is one for each word");
        Kind::Vm(Box::new(Target::new(model, settings.clone())))
    };
    let kinds: Vec<_> = (known.into_iter())
        .map(|kind| kind.unwrap_or_else(&mut next_model))
        .collect();

    // Clones share the cores, so timings compare only if every target has as many.
    let mut clones = most;
    for kind in &kinds {
        if let Kind::Vm(target) = kind {
            clones = affordable(home, target, allowed(home, target, clones)?)?;
        }
    }
    let subject = |(word, kind)| Subject {
        parallel: if matches!(kind, Kind::Vm(_)) {
            clones
        } else {
            most
        },
        word,
        kind,
    };
    Ok(words.into_iter().zip(kinds).map(subject).collect())
}

/// How many of the `wanted` clones macOS allows. If none, the first one's start says why.
fn allowed(home: &Home, target: &Target, wanted: usize) -> Result<usize> {
    if target.settings.driver != DriverKind::Lume {
        return Ok(wanted);
    }
    let clones = lume::vacancies(home)?.clamp(1, wanted);
    if clones < wanted {
        tracing::info!(
            "macOS runs at most {} macOS guests, so clones run {clones} at a time, not {wanted}",
            lume::MOST_GUESTS
        );
    }
    Ok(clones)
}

/// How many of the `wanted` clones fit beside all that runs now.
fn affordable(home: &Home, target: &Target, wanted: usize) -> Result<usize> {
    let Some(room) = Room::here().filter(|_| wanted > 1 && !target.settings.force) else {
        return Ok(wanted);
    };
    let needs = Needs::of(home, target)?;
    let (first, further) = (needs.alone(), needs.beside([target]));
    let clones = within(room.free(), first, further).min(wanted);
    if clones < wanted {
        tracing::info!(
            "Memory is short, so clones run {clones} at a time, not {wanted}: {} needs {}, and {} for each further clone, and {} is free",
            target.name(),
            show(first),
            show(further),
            show(room.free())
        );
    }
    Ok(clones)
}

/// At least one, whose start says what to do if even that does not fit.
fn within(free: u64, first: u64, further: u64) -> usize {
    let more = free.saturating_sub(first) / further.max(1);
    usize::try_from(more.saturating_add(1)).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use super::within;

    #[test]
    fn further_clones_need_only_what_they_do_not_share() {
        let clones = [0, 10, 11, 12, 17].map(|free| within(free, 10, 2));
        assert_eq!(clones, [1, 1, 1, 2, 4]);
    }
}
