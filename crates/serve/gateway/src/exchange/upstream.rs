//! The upstream side of an exchange: an active request in a VM, or a request to a remote.

use std::sync::Arc;
use std::time::Duration;

use ::prompts::Tenant;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{Method, Response, StatusCode};
use fleet::ActiveRequest;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use home::Destination;
use hyper::body::Incoming;
use tokio::sync::OwnedSemaphorePermit;

use super::reply::EVENT_STREAM;
use super::tally::{Counts, TokenCounter};
use super::{Interrupt, prompts, slots};
use crate::endpoint::Endpoint;
use crate::failure::Failure;
use crate::request::Request;
use crate::state::GatewayState;

/// The kind of an answer's body, as its head gives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BodyKind {
    Whole,
    Events,
    Error(ErrorHead),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ErrorHead {
    status: StatusCode,
    retry_after: Option<Duration>,
}

impl ErrorHead {
    pub fn failure(self, destination: &Destination, body: &[u8]) -> Failure {
        // It is our key that was refused, not the caller's; and such messages quote a part of it.
        if let (Destination::Remote(remote), 401 | 403) = (destination, self.status.as_u16()) {
            let key = remote.key_env.as_deref().unwrap_or("--key-env");
            let cause = format!("it answered {}; check the key in {key}", self.status);
            return Failure::remote(&remote.name, &cause);
        }
        let mut failure = Failure::reported(self.status, body);
        failure.retry_after = self.retry_after;
        failure
    }
}

enum Permit {
    Vm(Box<ActiveRequest>),
    Remote { _permit: OwnedSemaphorePermit },
}

pub struct Upstream {
    /// The pending head, and later the body. One of the two keeps the connection open.
    head: Option<BoxFuture<'static, Result<Response<Incoming>, String>>>,
    body: Option<Incoming>,
    permit: Permit,
}

impl Upstream {
    /// Waits in the VM's queue, or takes a permit for a remote. The request is sent when the
    /// [head](Self::head) is asked for.
    pub async fn open(
        state: &Arc<GatewayState>,
        destination: &Destination,
        route: Endpoint,
        request: &Request,
        tenant: Tenant,
    ) -> Result<Self, Failure> {
        let (head, permit) = match destination {
            Destination::Vm(target) => {
                let (size, slot) = (request.size(target)?, request.slot_request(tenant).await);
                let admitted = state.fleet.admit(target, size, slot).await;
                let (active, stream) =
                    admitted.map_err(|refusal| Failure::refused(target.name(), refusal))?;
                let body = request.for_vm(active.slot()).await;
                let head = net::unix::send(stream, Method::POST, route.path(), body);
                (head.boxed(), Permit::Vm(active.into()))
            }
            Destination::Remote(remote) => {
                let path = route.remote_path().ok_or_else(|| {
                    let (name, path) = (&remote.name, route.path());
                    Failure::bad_request(format!("{name} is a remote, and only VMs have {path}"))
                })?;
                let permit = state.remotes.admit()?;
                let body = request.for_remote(&remote.model).await;
                let (state, remote) = (Arc::clone(state), remote.clone());
                let (dialect, betas) = (route.dialect(), request.betas.clone());
                let head = async move {
                    let remotes = &state.remotes;
                    remotes.send(&remote, path, dialect, betas, body).await
                };
                (head.boxed(), Permit::Remote { _permit: permit })
            }
        };
        Ok(Self {
            head: Some(head),
            body: None,
            permit,
        })
    }

    pub(super) async fn head(&mut self) -> Result<(BodyKind, &mut Incoming), Interrupt> {
        let answer = self.head.as_mut().expect("it is asked for once").await;
        self.head = None;
        let (head, body) = answer.map_err(Interrupt::Lost)?.into_parts();
        let header = |name| head.headers.get(name)?.to_str().ok();
        let status = head.status;
        let is_stream = header(CONTENT_TYPE).is_some_and(|kind| kind.starts_with(EVENT_STREAM));
        let seconds = header(RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
        let kind = match status.as_u16() {
            200 if is_stream => BodyKind::Events,
            200 => BodyKind::Whole,
            400..600 => BodyKind::Error(ErrorHead {
                status,
                retry_after: seconds.map(Duration::from_secs),
            }),
            _ => return Err(Interrupt::Lost(format!("it answered with status {status}"))),
        };
        Ok((kind, self.body.insert(body)))
    }

    pub async fn explain_failure(&mut self, destination: &Destination, symptom: String) -> Failure {
        self.body = None;
        let Permit::Vm(active) = &self.permit else {
            return Failure::remote(destination.name(), &symptom);
        };
        let cause = active.vm().exit_reason().await;
        Failure::vm(destination.name(), &cause.unwrap_or(symptom))
    }

    /// Stops the work, and counts the tokens that were processed.
    pub async fn cancel(&mut self, counter: &mut TokenCounter) {
        let (head, body) = (self.head.take(), self.body.take());
        if let Permit::Vm(active) = &self.permit
            && let Some(counts) = slots::cancel_and_count(active, head, body).await
        {
            counter.replace(counts);
        }
    }

    /// Waits until nothing is left in the request's slots of a request that has failed. Its other prompts
    /// may still be running.
    pub async fn settle(&mut self) {
        if matches!(&self.permit, Permit::Vm(active) if active.slot().is_some()) {
            self.cancel(&mut TokenCounter::default()).await;
        }
    }

    /// Corrects the input token count of an answer to several prompts.
    pub async fn count(&mut self, list: Option<Arc<[Box<str>]>>, counter: &mut TokenCounter) {
        if let (Permit::Vm(active), Some(list)) = (&self.permit, list)
            && let Some(input) = prompts::count(active.vm(), &list).await
        {
            counter.replace(Counts {
                input,
                ..counter.counts()
            });
        }
    }

    /// Ends the request, which has computed `counts`. Returns the device's time, if there is a device.
    pub fn close(self, is_answered: bool, counts: Counts) -> Option<Duration> {
        match (self.permit, self.body) {
            (Permit::Vm(mut active), _) => {
                let tokens = |count: u64| count.try_into().unwrap_or(u32::MAX);
                active.record(tokens(counts.input), tokens(counts.output));
                return active.finish();
            }
            // A connection is used again only if its last answer was read to the very end.
            (Permit::Remote { .. }, Some(body)) if is_answered => {
                let rest = net::collect(body, net::MAX_BUFFER);
                tokio::spawn(tokio::time::timeout(Duration::from_secs(1), rest));
            }
            (Permit::Remote { .. }, _) => {}
        }
        None
    }
}
