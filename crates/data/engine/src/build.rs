//! Compiles the engine. The build folder is kept, so an interrupted build resumes.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use files::{At, Lock};
use ggml_sys::COMMIT;
use terminal::Progress;

use crate::tool::Tool;
use crate::toolchain::Toolchain;
use crate::{Arch, Cache, Error, QUANTIZER, SERVER, cache, os, source, variant};

/// The build's revision. Raise it when its options or its compiler change, so that older builds are not reused.
const REVISION: u32 = 3;

const OPTIONS: &[&str] = &[
    "-GNinja",
    "-DCMAKE_BUILD_TYPE=Release",
    // One build serves host and guest, each of which loads the back end that its CPU can run.
    "-DBUILD_SHARED_LIBS=ON",
    "-DGGML_BACKEND_DL=ON",
    "-DGGML_CPU_ALL_VARIANTS=ON",
    "-DGGML_NATIVE=OFF",
    "-DLLAMA_BUILD_TESTS=ON",
];

/// The options that a cross-compiled guest's server shares with the host's build.
pub(crate) const SERVER_OPTIONS: &[&str] = &[
    // The server needs no network and no other programs, and the build downloads nothing.
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_SUBPROCESS=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
    // The cache may be inside a repository, whose commit is not the engine's.
    "-DGIT_EXE=OFF",
    "-DLLAMA_BUILD_NUMBER=0",
];

/// The options of a build for arm64 hosts on an x86-64 one, with Debian's cross compiler.
const CROSS_OPTIONS: &[&str] = &[
    "-DCMAKE_SYSTEM_NAME=Linux",
    "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
    "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
    "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
];

/// GCC's OpenMP library, which few hosts without a compiler have.
const OPENMP: &str = "libgomp.so.1";

const PURPOSE: &str = "build the engine";
const COMPILER: Tool = Tool {
    program: "c++",
    package: "g++",
    purpose: PURPOSE,
};
const CMAKE: Tool = Tool {
    program: "cmake",
    package: "cmake",
    purpose: PURPOSE,
};
const NINJA: Tool = Tool {
    program: "ninja",
    package: "ninja-build",
    purpose: PURPOSE,
};

pub const BUILD_TOOLS: [Tool; 4] = [source::PIP, COMPILER, CMAKE, NINJA];

/// Which of llama.cpp's programs an engine holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Programs {
    Serving,
    /// The serving programs, llama.cpp's test suites and its perplexity tool.
    Conformance,
    /// The serving programs, for any Linux host of an architecture.
    Portable(Arch),
}

impl Programs {
    fn names(self) -> &'static [&'static str] {
        match self {
            Self::Serving | Self::Portable(_) => &[SERVER, QUANTIZER],
            Self::Conformance => &[
                SERVER,
                QUANTIZER,
                "test-backend-ops",
                "test-llama-archs",
                "llama-perplexity",
            ],
        }
    }

    pub(crate) fn arch(self) -> Arch {
        match self {
            Self::Portable(arch) => arch,
            Self::Serving | Self::Conformance => Arch::HOST,
        }
    }

    /// The CPU back ends, the best first.
    fn variants(self) -> Vec<&'static str> {
        match self {
            Self::Portable(arch) => variant::all(arch).collect(),
            Self::Serving | Self::Conformance => variant::for_host().into(),
        }
    }
}

pub fn output(cache: &Cache, programs: Programs) -> PathBuf {
    let cpu = programs.variants()[0];
    let (cpu, suffix) = match programs {
        Programs::Serving => (cpu, ""),
        Programs::Conformance => (cpu, "-checks"),
        Programs::Portable(arch) => (arch.into_str(), "-portable"),
    };
    cache.path(format!("engines/{COMMIT}-r{REVISION}-{cpu}{suffix}"))
}

pub fn ensure(cache: &Cache, programs: Programs) -> Result<PathBuf, Error> {
    const WAITING_FOR: &str = "another build of the engine";
    Cache::ensure(output(cache, programs), WAITING_FOR, |out| {
        find_tools()?;
        let arch = programs.arch();
        let (source, toolchain) = std::thread::scope(|scope| {
            let source = scope.spawn(|| source::tree(cache));
            // An x86-64 guest runs this build too, so its compiler is pinned.
            let toolchain = (arch == Arch::X86_64).then(|| Toolchain::ensure(cache, arch));
            (source.join(), toolchain.transpose())
        });
        let source = source.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let toolchain = toolchain?;
        let build = source.with_file_name(format!("build-r{REVISION}-{arch}"));
        let _lock = Lock::acquire(&build.join("lock"), WAITING_FOR)?;
        let options = [OPTIONS, SERVER_OPTIONS, os::HOST.options].concat();
        let mut options = Vec::from_iter(options.into_iter().map(OsString::from));
        options.push(format!("-DLLAMA_BUILD_COMMIT={COMMIT}").into());
        options.extend(toolchain.as_ref().map(Toolchain::cmake_option));
        if toolchain.is_none() && arch != Arch::HOST {
            options.extend(CROSS_OPTIONS.iter().map(OsString::from));
        }
        let include = build.join("quick.cmake");
        files::write_atomic(&include, include_str!("quick.cmake"))?;
        options.push(option("CMAKE_PROJECT_llama.cpp_INCLUDE", &include));
        configure(&source, &build, options)?;

        let estimate = time_estimate(8);
        tracing::info!("Building llama.cpp {COMMIT}, once. {estimate}");
        let targets = (programs.variants().into_iter())
            .map(|name| format!("ggml-cpu-{name}"))
            .chain(programs.names().iter().map(|&name| name.into()));
        compile(&build, "Building the engine", targets)?;
        if let Some(library) = toolchain.map(|toolchain| toolchain.library(OPENMP)) {
            fs::copy(&library, out.join(OPENMP)).at("copy", &library)?;
        }
        collect(&build.join("bin"), programs, out)
    })
}

pub(crate) fn find_tools() -> Result<(), Error> {
    [COMPILER, CMAKE, NINJA]
        .into_iter()
        .try_for_each(|tool| tool.find().map(drop))
}

pub(crate) fn option(name: &str, path: &Path) -> OsString {
    let mut option = OsString::from(format!("-D{name}="));
    option.push(path);
    option
}

fn jobs() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// A sentence that estimates the time of a build that takes `on_one_core` minutes on one core.
pub(crate) fn time_estimate(on_one_core: usize) -> String {
    let (jobs, minutes) = (jobs(), on_one_core.div_ceil(jobs()).max(2));
    format!("On {jobs} cores that takes about {minutes} minutes")
}

pub(crate) fn configure(source: &Path, build: &Path, options: Vec<OsString>) -> Result<(), Error> {
    // CMake remembers a failed probe of the compiler, even one that failed because it was killed.
    if !build.join("build.ninja").exists() {
        drop(fs::remove_file(build.join("CMakeCache.txt")));
        drop(fs::remove_dir_all(build.join("CMakeFiles")));
    }
    CMAKE.run(
        |cmake| {
            cmake
                .arg("-S")
                .arg(source)
                .arg("-B")
                .arg(build)
                .args(options)
        },
        |_| (),
    )
}

pub(crate) fn compile(
    build: &Path,
    title: &str,
    targets: impl IntoIterator<Item = String>,
) -> Result<(), Error> {
    let mut task = None;
    NINJA.run(
        |ninja| {
            ninja
                .current_dir(build)
                .env("NINJA_STATUS", "[%f/%t] ")
                .arg(format!("-j{}", jobs()))
                .args(targets)
        },
        |line| {
            if let Some((done, total)) = parse_progress(line) {
                task.get_or_insert_with(|| Progress::steps(title, total))
                    .set(done);
            }
        },
    )
}

/// Parses `[12/213] Building …`. Skips the step or two of its own that Ninja counts first.
fn parse_progress(line: &str) -> Option<(u64, u64)> {
    let (done, total) = line.strip_prefix('[')?.split_once(']')?.0.split_once('/')?;
    Some((
        done.parse().ok()?,
        total.parse().ok().filter(|&total| total > 2)?,
    ))
}

fn collect(bin: &Path, programs: Programs, out: &Path) -> Result<(), Error> {
    for file in cache::list(bin)? {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        // The build folder may hold more than was asked for this time.
        let variant = name.strip_prefix("libggml-cpu-");
        let variant = variant.and_then(|rest| rest.strip_suffix(".so"));
        let is_wanted = match variant {
            Some(variant) => programs.variants().contains(&variant),
            None => name.starts_with("lib") || programs.names().contains(&&*name),
        };
        if is_wanted {
            cache::copy_into(&file, out)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::parse_progress;

    #[test]
    fn only_ninjas_own_count_is_progress() {
        assert_eq!(
            parse_progress("[12/213] Building CXX object a[1/2].o"),
            Some((12, 213))
        );
        assert_eq!(
            [
                parse_progress("[0/2] Re-checking globbed directories"),
                parse_progress("a.c:1: warning [-W/x]")
            ],
            [None, None]
        );
    }
}
