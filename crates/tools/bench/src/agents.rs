//! The part with `--agents N`: N clients take turns, each with a long system prompt of its own.

use serde::Serialize;
use vmm::blocking;

use crate::local::{RunningServers, StartMode};
use crate::prompts::Prompts;
use crate::rounds::alternate;
use crate::samples::{FirstToken, Sides};
use crate::side::{Request, Server, Servers};
use crate::stats::{Comparison, median};
use crate::{Error, Local, Workload};

const QUESTION_TOKENS: u32 = 16;
const ANSWER_TOKENS: u32 = 16;
/// The variant of the first agent's system prompt, which is past those of the other parts' prompts.
const FIRST_VARIANT: u32 = 1 << 10;

/// Each agent's first token in one round.
type Round = Vec<FirstToken>;

#[derive(Debug, Serialize)]
pub struct Agents {
    /// The rounds after the first, in which every prompt has been seen before.
    #[serde(flatten)]
    pub in_turn: Turns,
    /// The first round after both servers have been stopped and started. The VM boots, and reads its prompts from
    /// files in the page cache.
    pub restarted: Turns,
}

#[derive(Debug, Serialize)]
pub struct Turns {
    /// A round's mean, in which one miss shows. Of several rounds it is the median, without the one that computes
    /// the prompts.
    pub first_token_ms: Sides<Option<f64>>,
    /// The VM's time over native's.
    pub ratio: Option<f64>,
    pub ratio_ci95: Option<[f64; 2]>,
    /// The share of the prompts' tokens that were cached.
    pub hit_rate: Sides<f64>,
    pub samples: Sides<Vec<Round>>,
}

/// Takes the turns on the `running` servers of both `sides`, restarts those, and takes one more round.
pub async fn bench(
    sides: [&Local; 2],
    running: Vec<RunningServers>,
    workload: Workload,
) -> Result<Agents, Error> {
    let servers = |running: &[RunningServers]| [0, 1].map(|side| running[side].servers.clone());
    let before: [Servers; 2] = servers(&running);
    let (prompts, in_turn) = blocking(move || {
        let count = |text: &str| {
            Ok(before[0][0]
                .complete(Request::one_token(text))?
                .usage
                .prompt_tokens)
        };
        let prompts = Prompts::calibrate(false, count)?;
        let sides = before.each_ref().map(|side| side.first());
        let take = |server: &Server, number| round(server, &prompts, workload, number);
        let samples = alternate("Agents", sides, workload.rounds, take)?;
        Ok::<_, Error>((prompts, Turns::new(samples.into())))
    })
    .await?;

    tracing::info!("Restarting both sides");
    let mut restarted = Vec::new();
    for (side, running) in sides.into_iter().zip(running) {
        running.retire().await;
        restarted.push(side.start(1, StartMode::Cold).await?);
    }
    let after = servers(&restarted);
    blocking(move || {
        let take = |side: &Servers| round(&side[0], &prompts, workload, workload.rounds + 1);
        let samples = [vec![take(&after[0])?], vec![take(&after[1])?]];
        Ok(Agents {
            in_turn,
            restarted: Turns::new(samples.into()),
        })
    })
    .await
}

/// Has each agent ask a new question.
fn round(
    server: &Server,
    prompts: &Prompts,
    workload: Workload,
    number: u32,
) -> Result<Round, Error> {
    let turn = |agent: u16| {
        let system = prompts.of(workload.prompt_tokens, FIRST_VARIANT + u32::from(agent));
        let answer = server.complete(Request {
            system: Some(&system),
            tokens: ANSWER_TOKENS,
            ..Request::one_token(&prompts.of(QUESTION_TOKENS, number))
        })?;
        Ok(FirstToken::of(&answer))
    };
    (0..workload.agents).map(turn).collect()
}

impl Turns {
    fn new(samples: Sides<Vec<Round>>) -> Self {
        let means =
            samples.values(|round| round.iter().map(|it| it.ms).sum::<f64>() / round.len() as f64);
        let times = Comparison::paired(&means.native, &means.vm);
        Self {
            first_token_ms: means.map(|means| median(means.iter().copied())),
            ratio: times.as_ref().and_then(|it| it.share),
            ratio_ci95: times.and_then(|it| it.share_ci95),
            hit_rate: samples.map(|rounds| {
                let sum = |count: fn(&FirstToken) -> u32| {
                    rounds
                        .iter()
                        .flatten()
                        .map(count)
                        .map(f64::from)
                        .sum::<f64>()
                };
                sum(|it| it.cached_tokens.unwrap_or(0)) / sum(|it| it.prompt_tokens)
            }),
            samples,
        }
    }
}
