//! Cells that a spreadsheet or a data frame has rewritten: the score is the same, or there is a message.

use std::path::Path;

use eval::{Error, Suite};

fn parse(delimiter: char, column: &str, cell: &str) -> Result<Suite, Error> {
    let [prompt, other] = match column {
        "prompt" => ["contains", "a"],
        "max_tokens" | "system" => ["prompt,contains", "a,b"],
        _ => ["prompt", "a"],
    }
    .map(|cells| cells.replace(',', &delimiter.to_string()));
    let cell = cell.replace('"', "\"\"");
    let table = format!("{prompt}{delimiter}{column}\n{other}{delimiter}\"{cell}\"");
    Suite::parse(Path::new("cases"), table.as_bytes())
}

fn judge(column: &str, cell: &str, answer: &str) -> Result<(), String> {
    parse(',', column, cell).unwrap().cases[0].judge(answer, &[])
}

#[test]
fn every_spelling_of_a_value_takes_the_same_answers() {
    let values: [&[&str]; 13] = [
        &["7", "007", "7.0", "7,00", "+7", "７"],
        &["17"],
        &["7.5"],
        &["1.5", "1.50", "1,5"],
        &["0.25", ".25", "0,250", "2.5e-01"],
        &[
            "1000",
            "1e3",
            "1.00E+03",
            "1,000.00",
            "1.000,00",
            "1\u{202f}000",
            "1'000",
            "1,000",
        ],
        &["-40", "−40.0"],
        &["123456789012345678901234"],
        &["123456789012345678901235"],
        &["60%", "60.00%", "60,0\u{a0}%"],
        &["$8.5", "$8.50 ", "8,50 $"],
        &["true", "TRUE", "True"],
        &["false", "FALSE"],
    ];
    let spellings = || {
        (values.iter().enumerate()).flat_map(|(value, all)| all.iter().map(move |it| (value, it)))
    };
    for ((value, cell), (other, answer)) in
        spellings().flat_map(|cell| spellings().map(move |answer| (cell, answer)))
    {
        let equals = judge("equals", cell, answer).is_ok();
        assert_eq!(equals, value == other, "{cell} equals {answer}");
        let contains = |cell| judge("contains", cell, &format!("It is {answer}.")).is_ok();
        assert_eq!(
            contains(cell),
            contains(values[value][0]),
            "{cell} in {answer}"
        );
        assert!(contains(cell) || !equals, "{cell} in {answer}");
    }
}

#[test]
fn a_number_is_found_whole_and_not_as_a_part_of_another() {
    for (cell, answer) in [
        ("4", "2+2=4."),
        ("4", "A4, or $4"),
        ("200", "[100,200]"),
        ("3.11", "Python 3.11.4"),
        ("1969", "20.07.1969"),
        ("-5", "It is -5°C."),
        ("$5", "US$5"),
    ] {
        assert_eq!(judge("contains", cell, answer), Ok(()), "{answer}");
    }
    for (cell, answer) in [
        ("4", "2024"),
        ("5.00", "5.99"),
        ("5", "0.5"),
        ("-5", "3-5"),
        ("-5", "- 5"),
        ("0.5", "1.5"),
    ] {
        assert!(judge("contains", cell, answer).is_err(), "{answer}");
    }
    assert_eq!(judge("contains", r#"["3.14"]"#, "3.14159"), Ok(()));
    assert!(judge("contains", r#"["007"]"#, "7").is_err());
}

#[test]
fn a_miss_that_a_format_may_have_caused_says_so() {
    for column in ["equals", "contains"] {
        let reason = judge(column, "45352", "2024-03-01").unwrap_err();
        assert!(reason.contains("if a date was meant"), "{reason}");
        for (cell, answer) in [("0.5", "50%"), ("50%", "0.5"), ("$5.00", "5"), ("$5", "€5")] {
            let reason = judge(column, cell, answer).unwrap_err();
            assert!(reason.contains("a spreadsheet's format"), "{reason}");
        }
    }
}

#[test]
fn a_cell_that_has_lost_its_meaning_is_refused() {
    for column in ["prompt", "system", "equals", "contains", "regex"] {
        for (cell, cause) in [
            ("1.23457E+11", "digits may be lost"),
            ("6,02E+23", "digits may be lost"),
            ("2-Jan", "such as 1/2"),
            ("01. Feb", "such as 1/2"),
            ("Mar-24", "such as 1/2"),
            ("#NAME?", "formula"),
            ("Err:509", "formula"),
        ] {
            let message = parse(',', column, cell).unwrap_err().to_string();
            let start = format!("cases, line 2: {column} {cell:?}");
            assert!(
                message.starts_with(&start) && message.contains(cause),
                "{message}"
            );
        }
    }
    for cell in ["1.000", "3,142"] {
        let message = parse(';', "equals", cell).unwrap_err().to_string();
        assert!(message.contains("thousands or decimals"), "{message}");
    }
}

#[test]
fn a_cell_that_may_have_been_rewritten_gets_a_warning() {
    let warnings = |column, cell| parse('\t', column, cell).unwrap().warnings;
    for (column, cells, doubt) in [
        ("equals", "007|3.10", "without those zeros"),
        ("equals", "1,000|1.000", "a comma for thousands"),
        (
            "equals",
            "1.23E+04|0.333333333|1234567890123450000|1.2345678901234568e+17",
            "may have been rounded",
        ),
        (
            "contains",
            "1/2|1/2/2027|02.01.27|2027-01-02 00:00:00|9:30:00 AM|July 20, 1969|20-Jul-69",
            "rewrite dates",
        ),
        ("regex", "7|42.0|TRUE", "respell"),
        ("prompt", "7", "respell"),
        (
            "equals",
            "WAHR|#N/A|#####|nan|=\"007\"|'007|(5.00)|5.5-",
            "a spreadsheet's own",
        ),
    ] {
        for cell in cells.split('|') {
            let all = warnings(column, cell).concat();
            assert!(
                all.starts_with(&format!("line 2: {column} {cell:?}")) && all.contains(doubt),
                "{cell}: {all}"
            );
        }
    }
    for cell in [
        "42",
        "42.0",
        "3,14",
        "50%",
        "TRUE",
        "5 marbles",
        "Mario-64",
        "May",
        "1234567890123456789",
    ] {
        assert_eq!(warnings("equals", cell), [""; 0]);
    }
    let table = b"id,prompt,equals\n1.2E+11,a,3.142\n2-Jan,b,1/2\n007,c,3/4";
    let all = Suite::parse(Path::new("cases"), table).unwrap().warnings;
    assert!(matches!(&all[..], [one] if one.starts_with("line 3") && one.contains("2 cells")));
}

#[test]
fn max_tokens_is_taken_in_any_spelling_that_has_one_meaning() {
    let count = |cell| parse(';', "max_tokens", cell).map(|suite| suite.cases[0].max_tokens);
    for cell in [
        "1024.0",
        "1024,00",
        "1,024",
        "1.024",
        "1 024",
        "01024",
        "1.024E+03",
    ] {
        assert_eq!(count(cell).unwrap(), Some(1024), "{cell}");
    }
    for cell in ["1,000", "1.000", "64.5", "0", "-1", "6400%", "1e10", "TRUE"] {
        assert!(count(cell).is_err(), "{cell}");
    }
}
