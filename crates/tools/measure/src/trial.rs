//! One start and one short answer, to show that a driver works on this host.

use std::time::Instant;

use gateway::Gateway;
use machine::Fleet;
use serde::Serialize;

use crate::Error;
use crate::local::{Local, cold_limits};
use crate::side::{Request, Side};
use crate::threads::blocking;

const PROMPT: &str = "The history of the printing press begins";
const TOKENS: u32 = 64;

#[derive(Debug)]
pub struct Trial {
    pub outcome: Result<Tried, Error>,
    /// The VM's, whatever the outcome.
    pub log: String,
}

#[derive(Debug, Serialize)]
pub struct Tried {
    pub accel: Option<String>,
    pub start_s: f64,
    /// Of one answer, so only a rough figure.
    pub decode_tok_s: f64,
    /// Chosen greedily.
    pub text: String,
    pub warnings: Vec<String>,
}

impl Local {
    pub async fn try_out(&self) -> Trial {
        let mut log = String::new();
        let outcome = self.answer(&mut log).await;
        Trial { outcome, log }
    }

    async fn answer(&self, log: &mut String) -> Result<Tried, Error> {
        let (name, start) = (self.model.name.clone(), Instant::now());
        let given = vec![(name.clone(), self.model.clone())];
        let fleet = Fleet::within(
            cold_limits(),
            self.home.clone(),
            self.settings.clone(),
            given,
        )?;
        // It keeps the log of a VM that fails.
        let lease = fleet.start_given().pop().and_then(|(_, lease)| lease.ok());
        let gateway = Gateway::private(&self.home.dir, fleet)?;
        let outcome = async {
            gateway.start().await?;
            let (client, start_s) = (gateway.client()?, start.elapsed().as_secs_f64());
            blocking(move || ask(&Side::Ours { client, name }, start_s)).await
        };
        let outcome = outcome.await;
        log.extend(lease.map(|lease| lease.vm().log().since(0).0));
        outcome
    }
}

fn ask(server: &Side, start_s: f64) -> Result<Tried, Error> {
    let answer = server.complete(Request {
        tokens: TOKENS,
        ..Request::one_token(PROMPT)
    })?;
    let (status, time) = (server.status()?, answer.last_token - answer.first_token);
    Ok(Tried {
        accel: status.accel,
        start_s,
        decode_tok_s: f64::from(TOKENS - 1) / time.as_secs_f64(),
        text: answer.text,
        warnings: status.warnings,
    })
}
