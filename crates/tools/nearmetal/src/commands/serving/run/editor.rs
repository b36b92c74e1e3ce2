//! The chat's line editor. Its history stays in memory, as no prompt may reach a log.

use std::io::{IsTerminal, Write, stderr, stdin, stdout};
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::dup2_stdout;
use parking_lot::Mutex;
use rustyline::history::MemHistory;
use rustyline::{Config, Editor, Result};

const HISTORY_ENTRIES: usize = 1000;
const BRACKETED_PASTE_OFF: &[u8] = b"\x1b[?2004l";

pub struct LineEditor {
    editor: Arc<Mutex<Editor<(), MemHistory>>>,
    /// The terminal's modes before the chat.
    modes: Termios,
}

impl LineEditor {
    pub fn new() -> Result<Self> {
        let config = Config::builder()
            .max_history_size(HISTORY_ENTRIES)?
            .auto_add_history(true)
            .build();
        let history = MemHistory::with_config(&config);
        let editor = on_screen(|| Editor::with_history(config, history))?;
        Ok(Self {
            editor: Arc::new(Mutex::new(editor)),
            modes: tcgetattr(stdin())?,
        })
    }

    /// Reads one message. Pasted lines are part of it, and do not end it.
    pub async fn read(&self, prompt: &'static str) -> Result<String> {
        let editor = Arc::clone(&self.editor);
        vmm::blocking(move || on_screen(|| editor.lock().readline(prompt))).await
    }
}

impl Drop for LineEditor {
    fn drop(&mut self) {
        // A signal ends the command without waiting for a read, which would leave the terminal raw.
        let is_raw = tcgetattr(stdin()).is_ok_and(|modes| modes != self.modes);
        if is_raw && self.editor.is_locked() {
            _ = tcsetattr(stdin(), SetArg::TCSANOW, &self.modes);
            _ = stdout().write_all(&[BRACKETED_PASTE_OFF, b"\n"].concat());
        }
    }
}

/// Runs the editor, which draws on stdout. A stdout that is a file or a pipe is for the answers
/// alone, so stderr stands in for it meanwhile.
fn on_screen<T>(edit: impl FnOnce() -> Result<T>) -> Result<T> {
    if stdout().is_terminal() {
        return edit();
    }
    let answers = stdout().as_fd().try_clone_to_owned()?;
    dup2_stdout(stderr())?;
    let outcome = edit();
    dup2_stdout(answers)?;
    outcome
}
