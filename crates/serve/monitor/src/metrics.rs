//! `/metrics`. Tags are not a label, as callers choose them freely and each would be a new series.

use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use fleet::Status;
use keys::Caller;
use ledger::{Health, Record};
use prometheus::core::Collector;
use prometheus::proto::{Metric, MetricFamily};
use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, HistogramOpts, HistogramVec, Opts, Registry, TEXT_FORMAT,
    TextEncoder,
};

use crate::Monitor;
use crate::visible::Visible;

const CLIENT: &str = "client";
const SECONDS: [f64; 14] = [
    0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0,
];

/// The metrics of the requests since the gateway started.
pub struct Requests {
    set: MetricSet,
    ended: CounterVec,
    input: CounterVec,
    cached: CounterVec,
    hit_rate: GaugeVec,
    output: CounterVec,
    device: CounterVec,
    first_token: HistogramVec,
    duration: HistogramVec,
}

impl Requests {
    pub fn new() -> Self {
        let (set, labels) = (MetricSet::default(), &[CLIENT, "vm"]);
        Self {
            ended: set.counter(
                "requests_total",
                "Requests that have ended.",
                &[CLIENT, "vm", "outcome"],
            ),
            input: set.counter("input_tokens_total", "Tokens of prompts.", labels),
            cached: set.counter(
                "cached_tokens_total",
                "Tokens of prompts that were already in the cache.",
                labels,
            ),
            hit_rate: set.gauge(
                "cache_hit_ratio",
                "The share of the tokens of prompts that were cached.",
                labels,
            ),
            output: set.counter("output_tokens_total", "Tokens of answers.", labels),
            device: set.counter(
                "device_seconds_total",
                "The device's time for requests, measured on the host.",
                labels,
            ),
            first_token: set.histogram(
                "first_token_seconds",
                "From a request's arrival to its first token.",
                labels,
            ),
            duration: set.histogram(
                "request_duration_seconds",
                "From a request's arrival to its end.",
                labels,
            ),
            set,
        }
    }

    pub fn observe(&self, record: &Record) {
        let labels = &[record.client.as_str(), &record.vm];
        self.ended
            .with_label_values(&[labels[0], labels[1], record.outcome.into_str()])
            .inc();
        for (counter, tokens) in [
            (&self.input, record.input_tokens),
            (&self.cached, record.cached_tokens),
            (&self.output, record.output_tokens),
        ] {
            counter.with_label_values(labels).inc_by(tokens as f64);
        }
        let [input, cached] =
            [&self.input, &self.cached].map(|it| it.with_label_values(labels).get());
        if input > 0.0 {
            self.hit_rate.with_label_values(labels).set(cached / input);
        }
        if let Some(time) = record.device {
            let device = self.device.with_label_values(labels);
            device.inc_by(time.as_secs_f64());
        }
        let observe = |histogram: &HistogramVec, time: Duration| {
            histogram
                .with_label_values(labels)
                .observe(time.as_secs_f64());
        };
        observe(&self.duration, record.duration);
        if let Some(time) = record.first_token {
            observe(&self.first_token, time);
        }
    }

    fn gather(&self, only: Option<&str>) -> Vec<MetricFamily> {
        let mut families = self.set.0.gather();
        if let Some(client) = only {
            let is_own = |series: &Metric| {
                let mut labels = series.get_label().iter();
                labels.any(|label| label.name() == CLIENT && label.value() == client)
            };
            families.retain_mut(|family| {
                family.mut_metric().retain(is_own);
                !family.get_metric().is_empty()
            });
        }
        families
    }
}

pub async fn serve(
    State(monitor): State<Monitor>,
    Extension(caller): Extension<Caller>,
) -> Result<impl IntoResponse, (StatusCode, String)> {
    let text = vmm::blocking(move || encode(&monitor, &caller)).await;
    text.map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text))
        .map_err(|cause| (StatusCode::INTERNAL_SERVER_ERROR, cause.to_string()))
}

/// The metrics that `caller` may see, as text. This blocks, and takes longer with each client and VM.
fn encode(monitor: &Monitor, caller: &Caller) -> prometheus::Result<String> {
    let now = MetricSet::default();
    let vms = Visible::to(caller, &monitor.0.fleet).vms();
    now.add_vms(&vms);
    now.add_kv_caches(&vms);
    let is_short = u8::from(monitor.0.fleet.pressure().is_some());
    let pressure = now.plain_gauge("memory_pressure", "1 while the host is short of memory.");
    pressure.set(is_short.into());
    now.add_ledger(&monitor.0.ledger.health());
    let mut families = monitor.0.requests.gather(caller.sees_only());
    families.extend(now.0.gather());
    TextEncoder::new().encode_to_string(&families)
}

/// A registry, with constructors that register each metric.
#[derive(Default)]
struct MetricSet(Registry);

impl MetricSet {
    fn add_vms(&self, vms: &[Status]) {
        let state = self.gauge(
            "vm_state",
            "1 for the state of each VM, which is stopped for a named VM that is not running.",
            &["vm", "state"],
        );
        let active = self.gauge("vm_active_requests", "Requests in progress.", &["vm"]);
        let queued = self.gauge("vm_queued_requests", "Requests in the queue.", &["vm"]);
        let memory = self.gauge("vm_guest_memory_bytes", "The guest's memory.", &["vm"]);
        let busy = self.counter(
            "vm_device_seconds_total",
            "The device's time since the VM started.",
            &["vm"],
        );
        let read = self.counter(
            "vm_read_bytes_total",
            "Memory that the device has read. Its rate is the bandwidth used.",
            &["vm"],
        );
        let waited = self.counter(
            "vm_waiting_seconds_total",
            "Time for which the device had work, and waited for its turn.",
            &["vm"],
        );
        let paged_out = self.gauge(
            "vm_paged_out_bytes",
            "Weights that the host has taken back, and must read from the disk again.",
            &["vm"],
        );
        let prompts = self.gauge(
            "vm_prompt_cache_bytes",
            "The prompts that are cached outside the slots.",
            &["vm"],
        );
        for vm in vms {
            let name = &[vm.name.as_str()];
            state
                .with_label_values(&[name[0], vm.phase.into_str()])
                .set(1.0);
            active.with_label_values(name).add(vm.active as f64);
            queued.with_label_values(name).add(vm.queued as f64);
            prompts
                .with_label_values(name)
                .set(vm.prompt_cache_bytes as f64);
            paged_out
                .with_label_values(name)
                .add(vm.paged_out_bytes as f64);
            if let Some(bytes) = vm.guest_memory_bytes {
                memory.with_label_values(name).set(bytes as f64);
            }
            if let Some((seconds, meter)) = vm.device_seconds.zip(vm.device) {
                busy.with_label_values(name).inc_by(seconds);
                waited
                    .with_label_values(name)
                    .inc_by(meter.waiting_ns as f64 / 1e9);
                read.with_label_values(name).inc_by(meter.bytes_read as f64);
            }
        }
    }

    fn add_kv_caches(&self, vms: &[Status]) {
        let capacity = self.gauge(
            "vm_kv_cache_capacity_tokens",
            "The tokens that the KV cache has room for, in all slots.",
            &["vm"],
        );
        let tokens = self.gauge(
            "vm_kv_cache_tokens",
            "The tokens in the KV cache: active for running requests, up to a second late, and idle for what free slots keep.",
            &["vm", "state"],
        );
        let usage = self.gauge(
            "vm_kv_cache_usage_ratio",
            "The share of the KV cache that active requests hold.",
            &["vm"],
        );
        for vm in vms {
            let held = vm.kv_cache_active_tokens.zip(vm.kv_cache_idle_tokens);
            let Some(((active, idle), (ctx, slots))) = held.zip(vm.ctx.zip(vm.parallel)) else {
                continue;
            };
            let (name, room) = (vm.name.as_str(), f64::from(ctx) * f64::from(slots));
            capacity.with_label_values(&[name]).set(room);
            usage.with_label_values(&[name]).set(active as f64 / room);
            for (state, count) in [("active", active), ("idle", idle)] {
                tokens.with_label_values(&[name, state]).set(count as f64);
            }
        }
    }

    fn add_ledger(&self, health: &Health) {
        let up = self.plain_gauge("ledger_up", "0 while the ledger cannot be written.");
        up.set(u8::from(health.error.is_none()).into());
        let waiting = self.plain_gauge(
            "ledger_waiting_requests",
            "Requests that are not in the ledger yet, or not yet shipped to PostgreSQL.",
        );
        waiting.set(health.waiting as f64);
        let lost = options(
            "ledger_lost_requests_total",
            "Requests that were never recorded.",
        );
        self.register(Counter::with_opts(lost))
            .inc_by(health.lost as f64);
    }

    /// A gauge without labels.
    fn plain_gauge(&self, name: &str, help: &str) -> Gauge {
        self.register(Gauge::with_opts(options(name, help)))
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> CounterVec {
        self.register(CounterVec::new(options(name, help), labels))
    }

    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        self.register(GaugeVec::new(options(name, help), labels))
    }

    fn histogram(&self, name: &str, help: &str, labels: &[&str]) -> HistogramVec {
        let options = HistogramOpts::from(options(name, help)).buckets(SECONDS.into());
        self.register(HistogramVec::new(options, labels))
    }

    fn register<M: Collector + Clone + 'static>(&self, metric: prometheus::Result<M>) -> M {
        metric
            .and_then(|metric| self.0.register(Box::new(metric.clone())).map(|()| metric))
            .expect("the names are fixed, valid and distinct")
    }
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("nearmetal")
}
