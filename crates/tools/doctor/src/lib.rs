//! Checks of what this host can do, a fix for each problem, and a test of each driver.

#![forbid(unsafe_code)]

mod checks;
mod self_test;

use serde::Serialize;

pub use checks::{Check, check_host};
pub use self_test::{DriverTest, self_test};

#[derive(Debug, Serialize)]
pub struct Report {
    pub checks: Vec<Check>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub drivers: Vec<DriverTest>,
}

/// The report in Markdown, to send to someone else. A guest wrote some of it, so all is set as code.
pub fn markdown(report: &Report) -> String {
    let section = |title: &str, text: &str| {
        let lines = text.split(['\n', '\r']).map(|line| format!("    {line}\n"));
        format!("\n## {title}\n\n{}", lines.collect::<String>())
    };
    let table = |title, rows: Vec<[String; 3]>| {
        let line = |[name, verdict, detail]: [String; 3]| format!("{name:20} {verdict:7} {detail}");
        let lines: Vec<_> = rows.into_iter().map(line).collect();
        section(title, &lines.join("\n"))
    };
    let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
    let mut text = format!(
        "# nearmetal's self-test\n\nnearmetal {} with llama.cpp {}, on {os} for {arch}: {}\n",
        env!("CARGO_PKG_VERSION"),
        engine::COMMIT,
        platform::cpu_name().unwrap_or(arch.into())
    );
    text += &table(
        "Drivers",
        report.drivers.iter().map(DriverTest::row).collect(),
    );
    text += &table("The host", report.checks.iter().map(Check::row).collect());
    for test in report.drivers.iter().filter(|it| !it.log.is_empty()) {
        let title = format!("The log of {}", test.driver);
        text += &section(&title, test.log.trim_end());
    }
    text
}
