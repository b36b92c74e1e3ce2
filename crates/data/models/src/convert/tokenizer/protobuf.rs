//! Splits a Protocol Buffers message into fields. We read only six, which needs no compiler.

#[derive(Clone, Copy)]
pub(super) enum Field<'a> {
    Integer(u64),
    Bytes(&'a [u8]),
    Float(f32),
    Double,
}

/// Each field with its number, in order. `None` if the bytes are not a message.
pub(super) fn fields(mut rest: &[u8]) -> Option<Vec<(u64, Field<'_>)>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let key = varint(&mut rest)?;
        let field = match key & 7 {
            0 => Field::Integer(varint(&mut rest)?),
            1 => rest.split_off(..8).map(|_| Field::Double)?,
            2 => {
                let length = varint(&mut rest)?.try_into().ok()?;
                Field::Bytes(rest.split_off(..length)?)
            }
            5 => Field::Float(f32::from_le_bytes(rest.split_off(..4)?.try_into().ok()?)),
            _ => return None,
        };
        fields.push((key >> 3, field));
    }
    Some(fields)
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = rest.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}
