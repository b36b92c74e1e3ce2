//! The filter that keeps requests out of a VM's log.
//!
//! llama-server quotes what it refuses, in warnings, in errors and in bare lines. So only lines of
//! forms that are known to quote nothing are kept whole.

/// The starts of the lines of a guest's kernel and init, of QEMU and of our libraries in a guest.
const SYSTEM: [&str; 6] = [
    "Out of memory",
    "Kernel panic",
    "init: ",
    "qemu-system-",
    "nearmetal",
    "metal shim: ",
];

/// What may be kept of a line from a server that has had requests.
pub fn redact(line: &str) -> Option<String> {
    if let Some((time, rest)) = line.split_once(' ')
        && is_time(time)
        && let Some((level @ ("D" | "I" | "W" | "E"), message)) = rest.split_once(' ')
    {
        // A slot's warnings hold only counts of tokens.
        let is_safe = level == "I" || (level == "W" && message.starts_with("slot "));
        let message = if is_safe {
            message
        } else {
            "(withheld, as it may quote a request)"
        };
        return Some(format!("{time} {level} {message}"));
    }
    let is_kernels = line
        .strip_prefix('[')
        .and_then(|rest| rest.split_once("] "))
        .is_some_and(|(time, _)| is_time(time.trim_start()));
    let is_assertion = line.contains(": GGML_ASSERT(") && line.ends_with(" failed");
    let is_systems = SYSTEM.iter().any(|start| line.starts_with(start));
    (is_kernels || is_assertion || is_systems).then(|| line.into())
}

fn is_time(word: &str) -> bool {
    let is_number = |part: &str| part.parse::<u64>().is_ok();
    word.contains('.') && word.split('.').all(is_number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_and_the_causes_of_crashes_are_kept() {
        for line in [
            "0.13.757.664 I slot      release: id  0 | task 1 | stop processing: n_tokens = 6",
            "0.13.790.964 W slot   operator(): id  0 | task 4 | n_past was set to 4",
            "[   12.345678] Out of memory: Killed process 61 (llama-server)",
            "src/ggml.c:10: GGML_ASSERT(a != NULL) failed",
            "init: llama-server ended",
        ] {
            assert_eq!(redact(line).as_deref(), Some(line));
        }
    }

    #[test]
    fn complaints_lose_their_text_and_unknown_lines_are_dropped() {
        for level in ["D", "W", "E"] {
            let line = format!("0.1.2.3 {level} srv operator(): got exception: secret");
            let kept = format!("0.1.2.3 {level} (withheld, as it may quote a request)");
            assert_eq!(redact(&line), Some(kept));
        }
        for line in ["secret", "1. I have a secret", "[a] secret"] {
            assert_eq!(redact(line), None);
        }
    }
}
