//! What must hold on either system.

use std::hint::black_box;
use std::sync::Barrier;
use std::thread::{Builder, scope};
use std::time::{Duration, Instant};

use platform::{Resident, Thread};

#[test]
fn memory_that_we_touch_is_counted_and_fits_in_the_host() {
    const BYTES: usize = 64 << 20;
    let _touched = black_box(vec![1_u8; BYTES]);
    let ours = Resident::of(std::process::id()).unwrap().all;
    let total = platform::total_memory().unwrap();
    assert!((BYTES as u64..total).contains(&ours), "{ours} of {total}");
    assert!((1..=total).contains(&platform::available_memory().unwrap()));
    assert!(Resident::of(u32::MAX >> 1).is_none());
}

#[test]
fn a_thread_is_found_by_its_name_with_the_time_that_it_has_run() {
    const WORK: Duration = Duration::from_millis(20);
    let meeting = Barrier::new(2);
    let work = || {
        let (ours, start) = (Thread::current(), Instant::now());
        while ours.cpu_time() < Some(WORK) && start.elapsed().as_secs() < 60 {}
        meeting.wait();
        meeting.wait();
    };
    let times: Vec<_> = scope(|scope| {
        let busy = Builder::new().name("busy one".into());
        busy.spawn_scoped(scope, work).unwrap();
        meeting.wait();
        let found = Thread::named("busy one");
        let times = found.iter().map(Thread::cpu_time).collect();
        meeting.wait();
        times
    });
    assert!(
        matches!(times[..], [Some(time)] if time >= WORK),
        "{times:?}"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn only_a_team_that_needs_every_cpu_is_pinned() {
    let cpus = || platform::pinnable_cpus().unwrap();
    let all = cpus();
    for (index, cpu) in all.iter().enumerate() {
        platform::pin_thread(index, all.len());
        assert_eq!(cpus(), std::slice::from_ref(cpu));
    }
    platform::pin_thread(0, 1);
    assert_eq!(cpus(), all);
}

#[cfg(target_os = "linux")]
#[test]
fn only_the_pages_that_were_written_are_touched() {
    let page = rustix::param::page_size();
    // So large a block is fresh from the kernel, and only its first page has the allocator's header.
    let mut block = vec![0u8; 64 << 20];
    let skip = page + block.as_ptr().align_offset(page);
    let memory = &mut block[skip..skip + 4096 * page];
    platform::avoid_huge_pages(memory.as_mut_ptr(), memory.len());
    for at in [2000 * page, 2002 * page - 1, 3000 * page + 7] {
        memory[at] = 1;
    }
    let mut runs = platform::touched_pages(std::hint::black_box(memory));
    runs.retain(|run| run.start >= 1000 * page);
    assert_eq!(runs, [2000 * page..2002 * page, 3000 * page..3001 * page]);
}
