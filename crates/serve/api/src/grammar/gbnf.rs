//! Limits on a grammar in GBNF, for the work in which the guest's driver cannot stop llama-server.
//!
//! That is the search for left recursion, which takes every path through the rules that a rule can
//! begin with, and the test of a character class against the whole vocabulary.
//! Mistakes of syntax are left to llama-server.

use std::collections::HashMap;
use std::sync::LazyLock;

use regex::Regex;

use super::{LONGEST_REPETITION, MAX_TEXT_BYTES};

/// The most elements of rules that the search may read. That takes an emulated guest about a second.
const MAX_STEPS: usize = 1 << 28;
const MAX_DEPTH: usize = 512;

/// A comment, a literal, a character class, a model's token, a rule's head, a name, bounds, or a sign.
/// One that is never closed takes the rest of the text, so that no text is searched twice.
static LEXEME: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?sx)
        \#[^\r\n]* | "(\\.|[^"\\])*"? | \[(\\.|[^\]\\])*\]? | <[^>]*>?
        | [-0-9A-Za-z]+([\ \t]*::=)? | \{(\#[^\r\n]*|[^}])*\}? | [()|.*+?]"#;
    Regex::new(pattern).expect("it is valid")
});

/// A named rule, or a group in brackets.
struct Rule<'a> {
    name: &'a str,
    alternatives: Vec<Vec<Item>>,
}

#[derive(Clone, Copy)]
struct Item {
    /// The rule that it refers to, unless it is a terminal.
    rule: Option<usize>,
    /// Its size, at most. It is 0 for an item that leaves nothing in its rule, such as `""`.
    elements: usize,
    /// How often llama-server writes it out.
    copies: usize,
    /// How many of the copies are optional, one after another, as in `x?{2}`.
    optional_copies: usize,
}

/// The outcome of the search from one rule or item.
#[derive(Clone, Copy)]
struct Outcome {
    steps: usize,
    /// Whether the search goes on to the next item. It does so only after a rule with an empty alternative.
    may_be_empty: bool,
}

/// Returns the repetitions that the grammar's `{m,n}` stand for, or why the grammar is refused.
pub fn check(text: &str) -> Result<usize, String> {
    if text.contains('\0') {
        return Err(
            r"has a NUL character, at which llama-server would stop reading; write \x00".into(),
        );
    }
    let rules = parse(text)?;
    let mut search = Search {
        rules: &rules,
        outcomes: vec![None; rules.len()],
        path: Vec::new(),
    };
    let (mut steps, mut repetitions) = (0, 0);
    for item in rules.iter().flat_map(|rule| &rule.alternatives).flatten() {
        // Each copy may be a rule of its own, from which the search starts again.
        steps = bounded(steps + search.item(item)?.steps * item.copies)?;
        repetitions += item.copies - 1;
    }
    Ok(repetitions)
}

fn parse(text: &str) -> Result<Vec<Rule<'_>>, String> {
    let mut parser = Parser::default();
    for lexeme in LEXEME.find_iter(text) {
        parser.read(lexeme.as_str())?;
    }
    Ok(parser.rules)
}

#[derive(Default)]
struct Parser<'a> {
    rules: Vec<Rule<'a>>,
    ids: HashMap<&'a str, usize>,
    /// The rule that is being read, and the groups that are open in it.
    open: Vec<usize>,
}

impl<'a> Parser<'a> {
    fn read(&mut self, lexeme: &'a str) -> Result<(), String> {
        let first = lexeme.as_bytes()[0];
        let is_name = first == b'-' || first.is_ascii_alphanumeric();
        if let Some(name) = lexeme.strip_suffix("::=").filter(|_| is_name) {
            // A later definition replaces an earlier one.
            let id = self.id(name.trim_end());
            (self.rules[id].alternatives, self.open) = (vec![Vec::new()], vec![id]);
            return Ok(());
        }
        let Some(&current) = self.open.last() else {
            return Ok(());
        };
        match first {
            b'#' => {}
            b'|' => self.rules[current].alternatives.push(Vec::new()),
            b'(' => {
                let group = self.add_rule(self.rules[current].name);
                self.items(current).push(Item::reference(group));
                self.open.push(group);
            }
            b')' => drop(self.open.pop()),
            b'*' | b'+' | b'?' | b'{' => {
                if let Some(item) = self.items(current).last_mut() {
                    item.repeat(lexeme);
                }
            }
            b'[' | b'<' if lexeme.len() > MAX_TEXT_BYTES => {
                return Err(format!("has a class of over {MAX_TEXT_BYTES} bytes"));
            }
            _ if is_name => {
                let rule = self.id(lexeme);
                self.items(current).push(Item::reference(rule));
            }
            _ => self.items(current).push(Item::terminal(lexeme)),
        }
        Ok(())
    }

    /// The id of the rule `name`, which may be defined later.
    fn id(&mut self, name: &'a str) -> usize {
        let id = self
            .ids
            .get(name)
            .copied()
            .unwrap_or_else(|| self.add_rule(name));
        self.ids.insert(name, id);
        id
    }

    fn add_rule(&mut self, name: &'a str) -> usize {
        self.rules.push(Rule {
            name,
            alternatives: vec![Vec::new()],
        });
        self.rules.len() - 1
    }

    /// The items of a rule's last alternative.
    fn items(&mut self, id: usize) -> &mut Vec<Item> {
        self.rules[id]
            .alternatives
            .last_mut()
            .expect("there is always one")
    }
}

impl Item {
    const NOTHING: Self = Self {
        rule: None,
        elements: 0,
        copies: 1,
        optional_copies: 0,
    };

    fn reference(id: usize) -> Self {
        Self {
            rule: Some(id),
            elements: 1,
            ..Self::NOTHING
        }
    }

    fn terminal(lexeme: &str) -> Self {
        match lexeme {
            "\"\"" | "[]" | "[^]" => Self::NOTHING,
            _ => Self {
                elements: lexeme.len(),
                ..Self::NOTHING
            },
        }
    }

    /// Applies `*`, `+`, `?` or `{m,n}`.
    fn repeat(&mut self, operator: &str) {
        let code = String::from_iter(
            operator
                .split(['\r', '\n'])
                .filter_map(|line| line.split('#').next()),
        );
        let numbers = code.split(|it: char| !it.is_ascii_digit());
        let bounds = Vec::from_iter(numbers.filter_map(|it| it.parse::<usize>().ok()));
        let is_optional = matches!(operator, "*" | "?") || bounds.first() == Some(&0);
        let most = bounds.iter().copied().fold(1, usize::max);
        let times = |count: usize| count.saturating_mul(most).min(LONGEST_REPETITION);
        self.copies = times(self.copies);
        self.optional_copies = times(self.optional_copies).max(is_optional.into());
        let is_open = bounds.len() == 1 && code.contains(',');
        if bounds.last() == Some(&0) && !is_open {
            *self = Self::NOTHING;
        }
    }
}

/// llama-server's search for left recursion, which here remembers each rule's outcome.
struct Search<'a> {
    rules: &'a [Rule<'a>],
    outcomes: Vec<Option<Outcome>>,
    path: Vec<usize>,
}

impl Search<'_> {
    fn item(&mut self, item: &Item) -> Result<Outcome, String> {
        let terminal = Outcome {
            steps: 0,
            may_be_empty: false,
        };
        let once = item.rule.map_or(Ok(terminal), |id| self.rule(id))?;
        let visits = if once.may_be_empty {
            item.copies
        } else {
            item.optional_copies.max(1)
        };
        Ok(Outcome {
            steps: bounded((once.steps + item.elements) * visits)?,
            may_be_empty: once.may_be_empty || item.optional_copies > 0 || item.elements == 0,
        })
    }

    fn rule(&mut self, id: usize) -> Result<Outcome, String> {
        let Rule { name, alternatives } = &self.rules[id];
        if let Some(outcome) = self.outcomes[id] {
            return Ok(outcome);
        }
        if self.path.contains(&id) {
            return Err(format!(
                "has left recursion: the rule {name} can begin with itself"
            ));
        }
        if self.path.len() == MAX_DEPTH {
            return Err(format!(
                "has a chain of over {MAX_DEPTH} rules that begin with each other"
            ));
        }
        self.path.push(id);
        let mut outcome = Outcome {
            steps: 1,
            may_be_empty: false,
        };
        for items in alternatives {
            let mut is_leading = true;
            for item in items {
                outcome.steps += item.elements * item.copies;
                if is_leading {
                    let inner = self.item(item)?;
                    outcome.steps += inner.steps;
                    is_leading = inner.may_be_empty;
                }
            }
            outcome.steps += 1;
            outcome.may_be_empty |= items.iter().all(|item| item.elements == 0);
        }
        self.path.pop();
        self.outcomes[id] = Some(outcome);
        bounded(outcome.steps).map(|_| outcome)
    }
}

fn bounded(steps: usize) -> Result<usize, String> {
    let reason = || {
        format!(
            "takes over {MAX_STEPS} steps to check for left recursion, as too many of its rules begin with the same rules"
        )
    };
    (steps <= MAX_STEPS).then_some(steps).ok_or_else(reason)
}

#[cfg(test)]
mod tests {
    use std::{env, fs, path::Path};

    use super::*;

    /// A grammar in which each level refers to the next by `body`, where `@` stands for the next.
    fn levels(body: &str) -> String {
        let rule = |level| {
            format!(
                "a{level} ::= {}\n",
                body.replace('@', &format!("a{}", level + 1))
            )
        };
        format!(
            "root ::= a0\n{}a40 ::= .",
            String::from_iter((0..40).map(rule))
        )
    }

    #[test]
    fn the_engines_own_examples_pass() {
        let source = env::var_os("NEARMETAL_TEST_SOURCE").expect("`make check` sets it");
        for name in [
            "arithmetic",
            "c",
            "chess",
            "english",
            "japanese",
            "json",
            "json_arr",
            "list",
        ] {
            let text = fs::read_to_string(Path::new(&source).join(format!("grammars/{name}.gbnf")))
                .unwrap();
            assert!(parse(&text).unwrap().len() > 1);
            assert_eq!(check(&text).err(), None, "{name}");
        }
    }

    #[test]
    fn paths_double_only_through_what_a_rule_can_begin_with() {
        for body in [
            r#"@ "x" | @ "y""#,
            r#"@ @ | "" "a"{0}"#,
            r#"@?{2} "x""#,
            r#"@{0,} @"#,
            "@? @",
            r#"([] @) | "x"{0,1} @"#,
            "\"x\" | # \"\n @ | (<a\"> | @)",
        ] {
            assert!(
                check(&levels(body)).unwrap_err().contains("steps"),
                "{body}"
            );
        }
        for body in [
            "@ @",
            r#""(" @ | "[" @"#,
            "@+ @",
            r#""@ | @" [@|@] # | @ | @"#,
        ] {
            assert_eq!(check(&levels(body)), Ok(0), "{body}");
        }
    }

    #[test]
    fn left_recursion_is_refused_only_where_llama_server_would_find_it() {
        let direct = "root ::= e root \"x\" | \"y\"\ne ::= ";
        assert!(
            check(direct)
                .unwrap_err()
                .contains("the rule root can begin with itself")
        );
        assert_eq!(check(&format!("{direct}\ne ::= \"a\"*")), Ok(0));
        assert!(
            check(&format!("{direct}\0\ne ::= \"a\""))
                .unwrap_err()
                .contains("NUL")
        );
    }

    #[test]
    fn repetitions_are_counted_and_classes_and_chains_are_limited() {
        assert_eq!(
            check(r#"root ::= "{9}" [a-z]{ 2, 30 } ("c"{9}){2}{3} .{0,99999}"#),
            Ok(29 + 8 + 5 + 1999)
        );
        assert!(
            check(&format!("root ::= [{}]", "\\]".repeat(1024)))
                .unwrap_err()
                .contains("class")
        );
        assert!(
            check(&format!("root ::= {}", "(".repeat(60_000)))
                .unwrap_err()
                .contains("chain")
        );
    }
}
