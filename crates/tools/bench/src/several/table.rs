//! The tables of a run with several VMs.

use super::MultiVm;
use super::audio::Misses;
use super::report::Baseline;
use crate::report::Report;
use crate::table::{Table, fine_percent, interval, mib, percent, tok_s};

impl MultiVm {
    pub(crate) fn tables(&self, report: &Report) -> [Table; 3] {
        [self.totals(report), self.memory(report), self.deadlines()]
    }

    fn totals(&self, report: &Report) -> Table {
        let (conditions, planned) = (&report.conditions, &self.planned);
        let (vms, decode) = (conditions.workload.vms, report.speeds.decode.as_ref());
        let slots = self.batched_parallel;
        let head = [
            "DECODE OF ALL",
            "TOTAL",
            "PLANNED",
            "SPREAD",
            "THE VMS OVER IT",
            "95% INTERVAL",
        ];
        let baseline = |baseline: Option<&Baseline>, planned: Option<f64>| {
            [
                baseline.map(|it| tok_s(it.tok_s)),
                planned.map(tok_s),
                None,
                baseline.map(|it| percent(it.share)),
                baseline.and_then(|it| it.share_ci95).map(interval),
            ]
        };
        let all_vms = [
            decode.map(|it| tok_s(it.vm_tok_s)),
            planned.total_tok_s.map(tok_s),
            self.spread.vm.map(percent),
            None,
            None,
        ];
        let all_native = [
            decode.and_then(|it| it.native_tok_s).map(tok_s),
            None,
            self.spread.native.map(percent),
            decode.and_then(|it| it.share).map(percent),
            decode.and_then(|it| it.share_ci95).map(interval),
        ];
        let one_vm = baseline(self.one_vm.as_ref(), planned.one_vm_tok_s);
        let batched = baseline(self.batched.as_ref(), planned.batched_tok_s);
        let threads = self.native.threads;
        Table::new(&head)
            .row(&format!("{vms} VMs"), all_vms)
            .row(&format!("{vms} native, --threads {threads}"), all_native)
            .row("1 VM alone", one_vm)
            .row(&format!("1 VM, --parallel {slots}"), batched)
            .row(
                &format!("1 native, --parallel {slots}"),
                baseline(self.native_batched.as_ref(), None),
            )
    }

    fn memory(&self, report: &Report) -> Table {
        let (vms, planned) = (report.conditions.workload.vms, &self.planned);
        let (one, further) = (self.one_server_bytes, self.further_server_bytes);
        let (all, on_gpu) = (report.host_memory_bytes, self.further_gpu_bytes);
        let rows = [
            (
                "one server",
                [one.native, one.vm, Some(planned.one_vm_bytes)],
            ),
            (
                &format!("all {vms}"),
                [all.native, all.vm, Some(planned.host_bytes)],
            ),
            ("each further one", [further.native, further.vm, None]),
            (
                "each further one, on the GPU",
                [on_gpu.native, on_gpu.vm, planned.further_gpu_bytes],
            ),
            ("KV cache of one", [None, None, Some(planned.kv_bytes)]),
        ];
        let rows = rows.map(|(label, bytes)| (label, bytes.map(|bytes| bytes.map(mib))));
        Table::new(&["HOST MEMORY", "NATIVE", "VM", "PLANNED, WHEN FULL"]).rows(rows)
    }

    fn deadlines(&self) -> Table {
        let audio = &self.audio;
        let cells = |misses: Option<&Misses>, idle: Option<&Misses>| {
            let over = misses.zip(idle);
            let over = over.map(|(it, idle)| (it.missed_share - idle.missed_share) * 100.0);
            let steps = misses.and_then(|it| it.steps_per_s);
            [
                misses.map(|it| format!("{} of {}", it.missed, it.periods)),
                misses.map(|it| fine_percent(it.missed_share)),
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
        let [idle, busy, reserved] =
            [&audio.idle, &audio.busy, &audio.reserved].map(Option::as_ref);
        Table::new(&head)
            .row("idle host", cells(idle, None))
            .row("VMs busy", cells(busy, idle))
            .row("VMs busy, a core reserved", cells(reserved, idle))
    }
}
