//! Times greedy decoding with a draft model and with n-gram drafts, beside native servers with the same flags.
//!
//!     cargo bench --bench drafting -- MODEL DRAFT [prose] [edit]

mod common;

use std::ffi::OsStr;

use anyhow::{Context, Result};

use common::call::{BenchArgs, locate};
use common::figures::{self, ratios, row};
use common::home::{Home, MODEL};
use common::interleave;
use common::server::{Answer, Server};

const USAGE: &str = "cargo bench --bench drafting -- MODEL DRAFT";
const ROUNDS: usize = 3;
const TOKENS: u32 = 96;

/// New text, which only a model can guess; and an edit, which mostly repeats its prompt.
const TASKS: [(&str, &str); 2] = [
    (
        "prose",
        "Why is the sky blue? Here is an explanation for a curious reader.\n\n",
    ),
    ("edit", EDIT),
];
const EDIT: &str = r#"Before:

def load_orders(path):
    """Reads a CSV file of orders, and returns the total that each customer has spent."""
    totals = {}
    with open(path, newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            customer = row["customer"].strip().lower()
            amount = float(row["quantity"]) * float(row["unit_price"])
            totals[customer] = totals.get(customer, 0.0) + amount
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)

After renaming the function to read_orders:

"#;

/// Each VM's name and its flags.
const VMS: [(&str, &str); 3] = [
    ("plain", ""),
    ("draft", "--draft small"),
    ("ngram", "-- --spec-type ngram-simple"),
];

fn main() -> Result<()> {
    let call = BenchArgs::read(USAGE, 2, &TASKS.map(|(name, _)| name))?;
    let model = locate(&call.models[0])?;
    let draft = locate(call.models.get(1).context(USAGE)?)?;
    let home = Home::new(&model, "")?;
    home.add(&draft, "small")?;
    for (name, flags) in VMS {
        home.run(&format!(
            "vm create {name} --model {MODEL} --ctx 2048 --parallel 1 {flags}"
        ))?;
    }
    let gateway = Server::start(&home, &VMS.map(|(name, _)| name).join(" "))?;
    let engine = home.engine()?;
    let native = |flags: &str, file: Option<&OsStr>| {
        let words = "--ctx-size 2048 --parallel 1"
            .split(' ')
            .chain(flags.split_whitespace());
        Server::native(
            &engine,
            &model,
            &Vec::from_iter(words.map(OsStr::new).chain(file)),
        )
    };
    let natives = [
        native("", None)?,
        native(
            "--spec-type draft-simple --model-draft",
            Some(draft.as_os_str()),
        )?,
        native("--spec-type ngram-simple", None)?,
    ];

    figures::head();
    for (task, prompt) in TASKS.into_iter().filter(|(task, _)| call.wants(task)) {
        let sides: [_; 6] = std::array::from_fn(|at| match at % 2 {
            0 => (&natives[at / 2], MODEL),
            _ => (&gateway, VMS[at / 2].0),
        });
        let ask = |(server, name): (&Server, &str), _| server.ask_greedy(name, prompt, TOKENS);
        let answers = interleave(ROUNDS, sides, ask)?;
        let speeds = answers
            .each_ref()
            .map(|side| Vec::from_iter(side.iter().map(speed)));
        for (number, (vm, _)) in VMS.into_iter().enumerate() {
            for (offset, side) in ["native", "VM"].into_iter().enumerate() {
                let (at, plain) = (2 * number + offset, &answers[offset][0].text);
                let is_same = answers[at].iter().all(|it| it.text == *plain);
                let text = if is_same {
                    "the plain text"
                } else {
                    "OTHER TEXT"
                };
                row(
                    &format!("{task}, {vm}: {side}, {text}, tok/s"),
                    1,
                    speeds[at].clone(),
                );
            }
            let share = ratios(&speeds[2 * number + 1], &speeds[2 * number]);
            row(&format!("{task}, {vm}: VM over native"), 2, share);
        }
    }
    Ok(())
}

/// The tokens a second, after the first.
fn speed(answer: &Answer) -> f64 {
    let (first, last) = (answer.tokens[0], answer.tokens[answer.tokens.len() - 1]);
    f64::from(TOKENS - 1) / (last - first).as_secs_f64()
}
