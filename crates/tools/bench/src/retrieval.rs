//! The texts a second that an embedder or a reranker computes, in a VM and natively.

use std::fmt;
use std::time::Instant;

use models::Task;
use serde::Serialize;
use serde_json::json;
use vmm::blocking;

use crate::local::StartMode;
use crate::prompts::Prompts;
use crate::report::Conditions;
use crate::rounds::alternate;
use crate::samples::Sides;
use crate::side::Server;
use crate::stats::Comparison;
use crate::{Error, Local, Workload};

const SHORT_TOKENS: u32 = 24;
/// Half of what plain llama-server takes in one batch.
const LONG_TOKENS: u32 = 256;
/// Texts differ in length by up to so many tokens, as a server could reuse its graph for equal ones.
const SPREAD: u32 = 8;
const QUERY: &str = "a very long story";

/// One kind of work. A sample is so many requests, one after another.
#[derive(Clone, Copy, Debug, Serialize)]
struct Load {
    /// The kind of work: single short texts, a list of short texts, or a list of long ones.
    name: &'static str,
    /// The requests of one sample, which follow one another.
    requests: u32,
    texts_per_request: u32,
    /// The tokens of the longest text, with a reranker's query.
    tokens: u32,
}

#[derive(Debug, Serialize)]
struct Part {
    #[serde(flatten)]
    load: Load,
    native_texts_s: Option<f64>,
    vm_texts_s: f64,
    share: Option<f64>,
    share_ci95: Option<[f64; 2]>,
    samples: Sides<Vec<f64>>,
}

/// The report of `bench` for an embedder or a reranker.
#[derive(Debug, Serialize)]
pub struct RetrievalReport {
    task: Task,
    parts: Vec<Part>,
    pub warnings: Vec<String>,
    conditions: Conditions,
}

/// Runs the benchmark, on the gateway's runtime. Of the `workload`, only the rounds count.
pub async fn run_retrieval(vm: Local, workload: Workload) -> Result<RetrievalReport, Error> {
    let task = vm.model.task;
    let (locals, mut conditions) = blocking(move || {
        let mut conditions = Conditions::of_host(workload);
        let mut locals = [vm.to_native(), vm];
        for local in &mut locals {
            local.capacity = Some(local.capacity(2)?);
        }
        locals[1].describe(&mut conditions)?;
        for local in locals.iter_mut().filter(|it| it.settings.is_plain) {
            let flags = task_flags(local)?.split(' ').map(String::from);
            local.settings.flags.splice(..0, flags);
        }
        Ok::<_, Error>((locals, conditions))
    })
    .await?;
    let native = locals[0].start(1, StartMode::Cold).await?;
    let vm = locals[1].start(1, StartMode::Cold).await?;
    conditions.native_command = native.command();
    conditions.native_threads = native.threads();

    let servers = [native.servers.clone(), vm.servers.clone()];
    let long = conditions
        .ctx
        .map_or(LONG_TOKENS, |ctx| LONG_TOKENS.min(ctx * 7 / 8));
    blocking(move || {
        let servers = servers.each_ref().map(|side| &side[0]);
        let status = servers[1].status()?;
        (conditions.accel, conditions.kernels) = (Some(status.accel), status.kernels);
        conditions.instructions = status.instructions;
        let mut report = RetrievalReport {
            task,
            parts: Vec::new(),
            warnings: Vec::new(),
            conditions,
        };
        let prompts = Prompts::calibrate(false, |text| compute(servers[1], task, &[text.into()]))?;
        for (name, requests, texts_per_request, tokens) in [
            ("one short text", 32, 1, SHORT_TOKENS),
            ("short texts", 1, 64, SHORT_TOKENS),
            ("long texts", 1, 8, long),
        ] {
            let load = Load {
                name,
                requests,
                texts_per_request,
                tokens,
            };
            let sample = |server: &Server, round| load.sample(server, task, &prompts, round);
            report.add(
                load,
                alternate(name, servers.map(Some), workload.rounds, sample)?,
            );
        }
        Ok(report)
    })
    .await
}

/// What plain llama-server must be told, or it would not do the model's task at all.
fn task_flags(local: &Local) -> Result<&'static str, Error> {
    Ok(match local.model.task {
        Task::Reranking => "--reranking",
        _ if local.model.header()?.declares_pooling() => "--embedding",
        _ => "--embedding --pooling mean",
    })
}

/// Embeds or ranks the texts in one request. Returns their tokens.
fn compute(server: &Server, task: Task, texts: &[String]) -> Result<u32, Error> {
    let answer = match task {
        Task::Reranking => server.post("/v1/rerank", json!({"query": QUERY, "documents": texts})),
        _ => server.post(
            "/v1/embeddings",
            json!({"input": texts, "encoding_format": "base64"}),
        ),
    }?;
    let tokens = answer["usage"]["prompt_tokens"].as_u64();
    (tokens.and_then(|it| it.try_into().ok()))
        .ok_or(Error::Untimed("it came without a token count"))
}

impl Load {
    /// The texts a second. Both sides get the same texts in a round, and no round has those of another.
    fn sample(
        self,
        server: &Server,
        task: Task,
        prompts: &Prompts,
        round: u32,
    ) -> Result<f64, Error> {
        let count = self.requests * self.texts_per_request;
        let text = |index| {
            prompts.of(
                self.tokens.saturating_sub(index % SPREAD),
                round * count + index,
            )
        };
        let texts = Vec::from_iter((0..count).map(text));
        let start = Instant::now();
        for texts in texts.chunks(self.texts_per_request as usize) {
            compute(server, task, texts)?;
        }
        Ok(f64::from(count) / start.elapsed().as_secs_f64())
    }
}

impl RetrievalReport {
    fn add(&mut self, load: Load, [native, vm]: [Vec<f64>; 2]) {
        let speed = Comparison::paired(&native, &vm).expect("there are at least two rounds");
        if speed.is_noisy() {
            self.warnings.push(format!(
                "noise swamps the share for {}, which is not known to within 5 points; quiet the machine, or raise --rounds",
                load.name
            ));
        }
        self.parts.push(Part {
            load,
            native_texts_s: speed.native_tok_s,
            vm_texts_s: speed.vm_tok_s,
            share: speed.share,
            share_ci95: speed.share_ci95,
            samples: Sides { native, vm },
        });
    }

    /// Fails if a share is under `least`.
    pub fn require(&self, least: f64) -> Result<(), Error> {
        self.parts
            .iter()
            .try_for_each(|it| match (it.load.name, it.share) {
                (part, Some(share)) if share < least => {
                    Err(Error::UnderShare { part, share, least })
                }
                _ => Ok(()),
            })
    }
}

impl fmt::Display for RetrievalReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let model = self.conditions.model.as_deref().unwrap_or_default();
        writeln!(f, "{model}, {}, in texts a second\n", self.task)?;
        writeln!(
            f,
            "{:16}{:>6}{:>8}{:>9}{:>9}{:>7}  95% interval",
            "", "texts", "tokens", "native", "VM", "share"
        )?;
        for Part {
            load,
            native_texts_s,
            vm_texts_s,
            share,
            share_ci95,
            ..
        } in &self.parts
        {
            let [low, high] = share_ci95.unwrap_or_default().map(|it| it * 100.0);
            writeln!(
                f,
                "{:16}{:>6}{:>8}{:>9.1}{vm_texts_s:>9.1}{:>6.0}%  {low:.0}% to {high:.0}%",
                load.name,
                load.texts_per_request,
                load.tokens,
                native_texts_s.unwrap_or_default(),
                share.unwrap_or_default() * 100.0,
            )?;
        }
        let command = self
            .conditions
            .native_command
            .as_deref()
            .unwrap_or_default();
        writeln!(f, "\nnative: {command}")
    }
}
