//! The host's programs that we depend on.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::Error;

/// How many of a failed tool's last lines are shown.
const TAIL: usize = 25;

#[derive(Clone, Copy, Debug)]
pub struct Tool {
    pub program: &'static str,
    /// The Debian package that provides the program.
    pub package: &'static str,
    /// The end of the sentence "it is needed to …".
    pub purpose: &'static str,
}

pub(crate) const LDD: Tool = Tool {
    program: "ldd",
    package: "libc-bin",
    purpose: "list a program's libraries",
};

impl Tool {
    /// The tool's absolute path, found through `PATH`.
    pub fn find(self) -> Result<PathBuf, Error> {
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .filter_map(|dir| std::path::absolute(dir.join(self.program)).ok())
            .find(|path| {
                path.metadata()
                    .is_ok_and(|stat| stat.is_file() && stat.permissions().mode() & 0o111 != 0)
            })
            .ok_or(Error::MissingTool(self))
    }

    /// The command that installs the tool: Homebrew's on a Mac, and Debian's elsewhere.
    pub fn install_command(self) -> String {
        if !cfg!(target_os = "macos") {
            return format!("sudo apt-get install {}", self.package);
        }
        let formula = match self.package {
            "g++" => return "xcode-select --install".into(),
            "ninja-build" => "ninja",
            "python3-pip" => "python",
            "qemu-system-arm" => "qemu",
            same => same,
        };
        format!("brew install {formula}")
    }

    /// Runs the tool to completion, passing on each line of its output. It ends if we do.
    pub fn run(
        self,
        prepare: impl FnOnce(&mut Command) -> &mut Command,
        mut each_line: impl FnMut(&str),
    ) -> Result<(), Error> {
        let Self {
            program, purpose, ..
        } = self;
        let spawn_error = |cause| Error::Spawn { program, cause };
        let (output, writer) = std::io::pipe().map_err(spawn_error)?;
        let mut command = Command::new(self.find()?);
        command
            .env("LC_ALL", "C.UTF-8")
            .stdin(Stdio::null())
            .stdout(writer.try_clone().map_err(spawn_error)?)
            .stderr(writer);
        prepare(&mut command);
        let mut child = jail::spawn_with_death_signal(command).map_err(spawn_error)?;
        let mut tail = VecDeque::new();
        for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line).into_owned();
            each_line(&line);
            if tail.len() == TAIL {
                tail.pop_front();
            }
            tail.push_back(line);
        }
        if child.wait().map_err(spawn_error)?.success() {
            return Ok(());
        }
        Err(Error::Tool {
            program,
            purpose,
            output: tail.make_contiguous().join("\n"),
        })
    }

    pub fn lines(
        self,
        prepare: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<Vec<String>, Error> {
        let mut lines = Vec::new();
        self.run(prepare, |line| lines.push(line.to_owned()))?;
        Ok(lines)
    }
}
