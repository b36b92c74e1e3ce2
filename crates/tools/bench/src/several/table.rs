//! The tables of a run with several VMs.

use super::Several;
use super::audio::Misses;
use super::report::Rival;
use crate::report::Report;
use crate::table::{Table, interval, mib, percent, tok_s};

impl Several {
    pub(crate) fn tables(&self, report: &Report) -> [Table; 3] {
        [self.totals(report), self.memory(report), self.deadlines()]
    }

    fn totals(&self, report: &Report) -> Table {
        let (conditions, planned) = (&report.conditions, &self.planned);
        let (vms, decode) = (conditions.workload.vms, report.speeds.decode.as_ref());
        let slots = conditions.parallel.unwrap_or(1).saturating_mul(vms);
        let head = [
            "DECODE OF ALL",
            "TOTAL",
            "PLANNED",
            "SPREAD",
            "THE VMS OVER IT",
            "95% INTERVAL",
        ];
        let rival = |rival: Option<&Rival>, planned: Option<f64>| {
            [
                rival.map(|it| tok_s(it.tok_s)),
                planned.map(tok_s),
                None,
                rival.map(|it| percent(it.share)),
                rival.and_then(|it| it.share_ci95).map(interval),
            ]
        };
        Table::new(&head)
            .row(
                &format!("{vms} VMs"),
                [
                    decode.map(|it| tok_s(it.vm_tok_s)),
                    planned.total_tok_s.map(tok_s),
                    self.spread.vm.map(percent),
                    None,
                    None,
                ],
            )
            .row(
                &format!("{vms} native, --threads {}", self.native.threads),
                [
                    decode.and_then(|it| it.native_tok_s).map(tok_s),
                    None,
                    self.spread.native.map(percent),
                    decode.and_then(|it| it.share).map(percent),
                    decode.and_then(|it| it.share_ci95).map(interval),
                ],
            )
            .row(
                "1 VM alone",
                rival(self.one_vm.as_ref(), planned.one_vm_tok_s),
            )
            .row(
                &format!("1 VM, --parallel {slots}"),
                rival(self.batched.as_ref(), planned.batched_tok_s),
            )
    }

    fn memory(&self, report: &Report) -> Table {
        let (vms, planned) = (report.conditions.workload.vms, &self.planned);
        let (one, further) = (self.one_server_bytes, self.further_server_bytes);
        let all = report.host_memory_bytes;
        let cells = |bytes: [Option<u64>; 3]| bytes.map(|bytes| bytes.map(mib));
        Table::new(&["HOST MEMORY", "NATIVE", "VM", "PLANNED, WHEN FULL"])
            .row(
                "one server",
                cells([one.native, one.vm, Some(planned.one_vm_bytes)]),
            )
            .row(
                &format!("all {vms}"),
                cells([all.native, all.vm, Some(planned.host_bytes)]),
            )
            .row(
                "each further one",
                cells([further.native, further.vm, None]),
            )
            .row(
                "KV cache of one",
                cells([None, None, Some(planned.kv_bytes)]),
            )
    }

    fn deadlines(&self) -> Table {
        let audio = &self.audio;
        let cells = |misses: Option<&Misses>, idle: Option<&Misses>| {
            let over = misses.zip(idle);
            let over = over.map(|(it, idle)| (it.missed_share - idle.missed_share) * 100.0);
            let steps = misses.and_then(|it| it.steps_per_s);
            [
                misses.map(|it| format!("{} of {}", it.missed, it.periods)),
                misses.map(|it| format!("{:.2}%", it.missed_share * 100.0)),
                over.map(|points| format!("{points:+.2} points")),
                misses.map(|it| format!("{:.1} ms", it.worst_ms)),
                steps.map(|steps| format!("{steps:.1}/s")),
            ]
        };
        let head = [
            "AUDIO DEADLINES",
            "MISSED",
            "SHARE",
            "OVER IDLE",
            "WORST",
            "DECODE STEPS",
        ];
        let idle = audio.idle.as_ref();
        Table::new(&head)
            .row("idle host", cells(idle, None))
            .row("VMs busy", cells(audio.busy.as_ref(), idle))
            .row(
                "VMs busy, a core reserved",
                cells(audio.reserved.as_ref(), idle),
            )
    }
}
