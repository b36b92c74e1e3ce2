//! Calls of tools: those that a model makes, and those that a case expects.

use std::fmt;
use std::sync::Arc;

use api::Schema;
use serde::Serialize;
use serde_json::Value;

use crate::exact_json::ExactJson;
use crate::text::json_excerpt;

/// A call that a model has made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Call {
    pub name: String,
    /// The arguments as the model wrote them, which may not be JSON.
    pub arguments: String,
}

#[derive(Debug)]
pub struct ExpectedCall {
    pub name: String,
    /// The arguments, and their text for messages.
    pub arguments: Option<(ExactJson, String)>,
    pub schema: Option<Arc<Schema>>,
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [name, arguments] = [&self.name, &self.arguments].map(|text| json_excerpt(text));
        write!(f, "{name}({arguments})")
    }
}

impl ExpectedCall {
    /// Checks the arguments of a call of the right tool.
    fn check(&self, call: &Call) -> Result<(), String> {
        let name = &self.name;
        // Some servers send nothing for a tool that has no parameters.
        let json = Some(call.arguments.trim()).filter(|json| !json.is_empty());
        let json = json.unwrap_or("{}");
        let Ok(arguments @ Value::Object(_)) = serde_json::from_str(json) else {
            return Err(format!(
                "calls {name} with arguments that are no JSON object"
            ));
        };
        if let Some((expected, text)) = &self.arguments
            && ExactJson::parse(json).ok().as_ref() != Some(expected)
        {
            let [got, want] = [json, text].map(json_excerpt);
            return Err(format!("calls {name} with {got}, and not with {want}"));
        }
        let fits = (self.schema.as_ref()).map_or(Ok(()), |schema| schema.check(&arguments));
        fits.map_err(|misfit| format!("calls {name} with JSON that {misfit}"))
    }
}

/// Checks that the `calls` are those `expected` and no others, in any order.
pub fn check(expected: &[ExpectedCall], calls: &[Call]) -> Result<(), String> {
    let fitting = Vec::from_iter(expected.iter().map(|wanted| {
        let fits = |call: &Call| call.name == wanted.name && wanted.check(call).is_ok();
        Vec::from_iter((0..calls.len()).filter(|&index| fits(&calls[index])))
    }));
    let mut owners = vec![None; calls.len()];
    let unmet = Vec::from_iter(
        (0..expected.len())
            .filter(|&index| !assign(index, &fitting, &mut owners, &mut vec![false; calls.len()])),
    );
    let spare = calls.iter().zip(owners).filter(|(_, it)| it.is_none());
    let mut spare = Vec::from_iter(spare.map(|(call, _)| call));
    let mut misses = Vec::new();
    for wanted in unmet.into_iter().map(|index| &expected[index]) {
        let is_named = |call: &Call| call.name == wanted.name;
        let nearest = spare.iter().position(|call| is_named(call));
        misses.push(match nearest.map(|at| wanted.check(spare.remove(at))) {
            Some(Err(miss)) => miss,
            _ if calls.iter().any(is_named) => format!("calls {} too few times", wanted.name),
            _ => format!("does not call {}", wanted.name),
        });
    }
    if let Some(first) = spare.first() {
        misses.push(match spare.len() {
            1 => format!("makes a call that is not expected: {first}"),
            count => format!("makes {count} calls that are not expected, first {first}"),
        });
    }
    misses.is_empty().then_some(()).ok_or(misses.join("; "))
}

/// Gives the expected call `wanted` one of the calls `fitting` it, and moves that call's owner on to another if
/// need be. The first fit would not do: a name alone could take the only call with another's arguments.
fn assign(
    wanted: usize,
    fitting: &[Vec<usize>],
    owners: &mut [Option<usize>],
    tried: &mut [bool],
) -> bool {
    for &call in &fitting[wanted] {
        if !std::mem::replace(&mut tried[call], true)
            && owners[call].is_none_or(|owner| assign(owner, fitting, owners, tried))
        {
            owners[call] = Some(wanted);
            return true;
        }
    }
    false
}
