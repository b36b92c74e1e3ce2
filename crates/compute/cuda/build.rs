//! Compiles the kernels with NVRTC, which `scripts/setup` puts in [`NVRTC`].
//!
//! Without it the images are left empty, and a GPU computes with ggml's kernels.

use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::{env, fs, thread};

use libloading::Library;

const NVRTC: &str = "target/nvrtc";
const LIBRARIES: &str = "nvidia/cuda_nvrtc/lib";

/// The architectures, each with the kinds of image that are kept for it.
const TARGETS: [(&str, &[&str]); 3] = [
    ("sm_80", &["CUBIN", "PTX"]),
    ("sm_90a", &["CUBIN"]),
    ("sm_120", &["CUBIN"]),
];

type Program = *mut c_void;

struct Nvrtc {
    library: Library,
    /// NVRTC asks for this one by its name alone, so it must be loaded already.
    _builtins: Library,
}

impl Nvrtc {
    fn open(folder: &Path) -> Option<Self> {
        // SAFETY: these are NVIDIA's libraries, which do nothing when they are loaded.
        let open = |name| unsafe { Library::new(folder.join(name)) }.expect("NVRTC loads");
        folder.is_dir().then(|| Self {
            _builtins: open("libnvrtc-builtins.so.12.8"),
            library: open("libnvrtc.so.12"),
        })
    }

    /// # Safety
    /// `F` must be the function's type.
    unsafe fn function<F: Copy>(&self, name: &str) -> F {
        // SAFETY: as the caller promises.
        *unsafe { self.library.get(format!("nvrtc{name}").as_bytes()) }.expect("NVRTC has it")
    }

    fn compile(&self, kernels: &Path, arch: &str) -> Program {
        type Texts = *const *const c_char;
        type Create =
            extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
        type Compile = extern "C" fn(Program, usize, Texts) -> c_int;
        let options = [
            format!("--gpu-architecture={arch}"),
            format!("--include-path={}", kernels.display()),
            format!("--define-macro=HOPPER={}", u8::from(arch == "sm_90a")),
            "--std=c++20".into(),
            "--device-as-default-execution-space".into(),
            // Else the same expression might round differently in two kernels.
            "--fmad=false".into(),
        ];
        let options = options.map(|it| CString::new(it).expect("a path has no zero"));
        let (options, mut program) = (options.each_ref().map(|it| it.as_ptr()), null_mut());
        let source = c"#include <all.cu>".as_ptr();
        // SAFETY: those are the functions' types.
        let (create, compile): (Create, Compile) = unsafe {
            (
                self.function("CreateProgram"),
                self.function("CompileProgram"),
            )
        };
        assert_eq!(
            create(&raw mut program, source, null(), 0, null(), null()),
            0
        );
        let status = compile(program, options.len(), options.as_ptr());
        let log = self.output(program, "ProgramLog");
        let log = String::from_utf8_lossy(&log);
        assert!(
            status == 0 && !log.contains("warning"),
            "for {arch}:\n{log}"
        );
        program
    }

    fn output(&self, program: Program, kind: &str) -> Vec<u8> {
        type Get<T> = extern "C" fn(Program, *mut T) -> c_int;
        // SAFETY: those are the functions' types.
        let (get_size, get): (Get<usize>, Get<u8>) = unsafe {
            (
                self.function(&format!("Get{kind}Size")),
                self.function(&format!("Get{kind}")),
            )
        };
        let mut size = 0;
        assert_eq!(get_size(program, &raw mut size), 0);
        let mut bytes = vec![0; size];
        assert_eq!(get(program, bytes.as_mut_ptr()), 0);
        bytes
    }
}

fn main() {
    let folder = |name| PathBuf::from(env::var_os(name).expect("cargo sets it"));
    let (own, out) = (folder("CARGO_MANIFEST_DIR"), folder("OUT_DIR"));
    let (kernels, tools) = (own.join("kernels"), own.join("../../..").join(NVRTC));
    // Cargo would run this script every time if a watched folder were missing.
    fs::create_dir_all(&tools).expect("the target folder is writable");
    for watched in [&kernels, &tools] {
        println!("cargo::rerun-if-changed={}", watched.display());
    }
    let is_for_linux = env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    // Clippy reads only the Rust.
    let nvrtc = (is_for_linux && !cfg!(clippy)).then(|| Nvrtc::open(&tools.join(LIBRARIES)));
    let (nvrtc, kernels, out) = (nvrtc.as_ref().and_then(Option::as_ref), &kernels, &out);
    thread::scope(|scope| {
        for (arch, kinds) in TARGETS {
            scope.spawn(move || {
                let compiled = nvrtc.map(|nvrtc| (nvrtc, nvrtc.compile(kernels, arch)));
                for kind in kinds {
                    let image = compiled.map(|(nvrtc, program)| nvrtc.output(program, kind));
                    let path = out.join(format!("{arch}.{}", kind.to_lowercase()));
                    fs::write(path, image.unwrap_or_default())
                        .expect("the build's folder is writable");
                }
            });
        }
    });
}
