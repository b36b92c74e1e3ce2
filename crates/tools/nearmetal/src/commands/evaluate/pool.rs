//! One target while it runs: its clones, or the way to a remote.

use std::cell::RefCell;

use anyhow::Result;
use eval::Case;
use futures_util::future::join_all;
use gateway::{Client, Gateway};
use machine::{Fleet, Home, Settings, Target};
use terminal::Progress;

use super::ask::{Answer, ask};
use super::safe;
use super::subject::{Kind, Subject};

/// Dropping it stops the clones.
#[derive(Debug)]
pub struct Pool<'a> {
    subject: &'a Subject,
    /// Each has one case at a time.
    seats: Vec<Client>,
    _gateways: Vec<Gateway>,
}

impl<'a> Pool<'a> {
    pub async fn start(home: &Home, subject: &'a Subject) -> Result<Self> {
        let (seats, gateways) = match &subject.kind {
            Kind::Vm(target) => {
                let clones = clones(home, target, subject.parallel).await?;
                let seats: Result<_, _> = clones.iter().map(Gateway::client).collect();
                (seats?, clones)
            }
            Kind::Remote { .. } => {
                let fleet = Fleet::new(home.clone(), Settings::default(), Vec::new())?;
                let gateway = Gateway::recorded(&home.dir, fleet)?;
                let seats: Result<_, _> = (0..subject.parallel).map(|_| gateway.client()).collect();
                (seats?, vec![gateway])
            }
        };
        Ok(Self {
            subject,
            seats,
            _gateways: gateways,
        })
    }

    pub fn seats(&self) -> usize {
        self.seats.len()
    }

    /// The answers are in the order of the cases.
    pub async fn ask_all(&self, cases: &[Case], max_tokens: u32) -> Vec<Answer> {
        let queue = RefCell::new(cases.iter().enumerate());
        let next = &|| queue.borrow_mut().next();
        let task = &RefCell::new(Progress::steps(&self.subject.word, cases.len() as u64));
        let answers = join_all(self.seats.iter().map(|client| async move {
            let mut answers = Vec::new();
            while let Some((index, case)) = next() {
                let answer = ask(client, &self.subject.kind, case, max_tokens).await;
                answers.push((index, answer));
                task.borrow_mut().advance(1);
            }
            answers
        }))
        .await;
        let mut answers: Vec<_> = answers.into_iter().flatten().collect();
        answers.sort_by_key(|&(index, _)| index);
        answers.into_iter().map(|(_, answer)| answer).collect()
    }
}

async fn clones(home: &Home, target: &Target, wanted: usize) -> Result<Vec<Gateway>> {
    let mut target = target.clone();
    if target.settings.threads.is_none() {
        // With the engine's kernels, an answer would otherwise depend on how many others were busy.
        let each = usize::from(target.settings.threads()) / wanted;
        target.settings.threads = Some(each.max(1).try_into()?);
    }
    // The first boot leaves a snapshot, which the others resume from.
    let mut clones = vec![clone(home, &target).await?];
    let mut refusal = None;
    for further in join_all((1..wanted).map(|_| clone(home, &target))).await {
        match further {
            Ok(clone) => clones.push(clone),
            Err(error) => refusal = Some(error),
        }
    }
    if let Some(error) = refusal {
        tracing::info!(
            "Going on with {} of {wanted} clones: {}",
            clones.len(),
            safe(&error.to_string())
        );
    }
    Ok(clones)
}

async fn clone(home: &Home, target: &Target) -> Result<Gateway> {
    let limits = gateway::Config::load(&home.dir)?.limits();
    let fleet = Fleet::clone_of(limits, home.clone(), target.clone());
    let gateway = Gateway::recorded(&home.dir, fleet)?;
    gateway.start().await?;
    Ok(gateway)
}
