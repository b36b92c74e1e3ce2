#![forbid(unsafe_code)]

fn main() {
    // Anywhere but in a guest, booting would mount over the system and turn it off.
    #[cfg(target_os = "linux")]
    if std::process::id() == 1 {
        nearmetal_init::boot();
    }
    eprintln!("nearmetal-init runs only as PID 1 of a guest");
    std::process::exit(2);
}
