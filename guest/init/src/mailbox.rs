//! Makes the mailbox out of the memory that the host shares with the device.
//!
//! It must be huge pages. The kernel moves ordinary pages when it compacts memory, locked or not,
//! and the device would go on reading the old ones.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use wire::boot::SHARED_NODE;
use wire::mailbox::{BYTES, Mailbox, PAGE_BYTES, PAGES, PageList};

use crate::{Context, Result};

/// Returns the mailbox, and where its pages are in the shared memory.
pub fn allocate(shared_base: u64) -> Result<(File, PageList)> {
    // These are the guest's only huge pages, so the file below can get no others.
    let pool = format!(
        "/sys/devices/system/node/node{SHARED_NODE}/hugepages/hugepages-2048kB/nr_hugepages"
    );
    fs::write(pool, PAGES.to_string())
        .context("reserve huge pages, which needs NUMA and hugetlbfs in the kernel")?;
    let file = File::from(
        memfd_create("mailbox", MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
            .context("create the mailbox")?,
    );
    file.set_len(BYTES as u64).context("size the mailbox")?;

    let mailbox = Mailbox::map(&file).context("get the mailbox's huge pages")?;
    let pagemap = File::open("/proc/self/pagemap").context("open the page map")?;
    let mut pages = PageList::default();
    for (index, page) in pages.iter_mut().enumerate() {
        // A page has no address until it is touched.
        mailbox.store(index * PAGE_BYTES, 0);
        let physical = physical_address(&pagemap, mailbox.address() + index * PAGE_BYTES)?;
        *page = physical
            .checked_sub(shared_base)
            .ok_or("a mailbox page is not in the shared memory")?
            / PAGE_BYTES as u64;
    }
    Ok((file, pages))
}

fn physical_address(pagemap: &File, address: usize) -> Result<u64> {
    const FRAME_NUMBER: u64 = (1 << 55) - 1;
    let page_size = rustix::param::page_size();
    let mut entry = [0; 8];
    let position = address / page_size * entry.len();
    pagemap
        .read_exact_at(&mut entry, position as u64)
        .context("read the page map")?;
    Ok((u64::from_ne_bytes(entry) & FRAME_NUMBER) * page_size as u64)
}
