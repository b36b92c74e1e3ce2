//! A real executor, on the CPU and on each card, with honest devices and with hostile ones.

mod fixture;
mod hostile;
#[allow(dead_code, reason = "the device's tests use the rest")]
mod running;

use std::sync::Barrier;

use self::fixture::Fixture;
use self::running::{Running, TERMS, all_hardware};

#[test]
fn vms_share_passes_and_each_gets_the_bits_that_it_gets_alone() {
    let fixture = Fixture::new();
    for gpu in all_hardware() {
        let executor = Running::start(Some(fixture.file.path()), gpu.clone());
        // So steps at different depths meet each other, and chunks of prompts.
        let prompts = [(0, 1), (1, 5), (2, 40), (3, 100)];
        let start = Barrier::new(prompts.len());
        let answer = |(text, prompt), start: Option<&Barrier>| {
            let device = fixture.device(executor.join(TERMS));
            start.map(Barrier::wait);
            let answers = [(); 2].map(|()| device.answer(text, prompt, 12));
            (answers, device.client.take_usage().shared)
        };
        let alone = prompts.map(|it| answer(it, None));
        let together = std::thread::scope(|scope| {
            let (answer, start) = (&answer, &start);
            (prompts.map(|it| scope.spawn(move || answer(it, Some(start)))))
                .map(|it| it.join().unwrap())
        });
        assert!(alone[0].0 != alone[1].0 && alone[0].0[0][1] != alone[0].0[0][2]);
        for ((expected, never), (found, shared)) in alone.into_iter().zip(together) {
            assert!(found == expected, "{gpu:?}");
            assert!(never == 0 && shared > 0, "{gpu:?}");
        }
    }
}
