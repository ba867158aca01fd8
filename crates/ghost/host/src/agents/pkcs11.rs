//! What a guest may ask of p11-kit's server: to find objects, read what is public of them, log in as the user, and sign,
//! verify, encrypt, decrypt and digest. It cannot make, change, wrap, derive or destroy an object, nor set a PIN.
//!
//! After a byte for its version, each message of p11-kit's has a code, options and a body. A body has the call's number,
//! a string that lists the types of its arguments, and those arguments. The server checks that list against the number.

use std::io::Result;

use super::{Fields, MAX_MESSAGE, Owner, Peer, counted};

/// The numbers below are those of the first version, which all clients speak.
const VERSION: u8 = 0;

const LOGIN: u32 = 18;
const GET_ATTRIBUTE_VALUE: u32 = 24;
const FIND_OBJECTS_INIT: u32 = 26;
const ENCRYPT_INIT: u32 = 29;
const DECRYPT_INIT: u32 = 33;
const DIGEST_INIT: u32 = 37;
const SIGN_INIT: u32 = 42;
const SIGN: u32 = 43;
const VERIFY_INIT: u32 = 48;

const CKR_ATTRIBUTE_SENSITIVE: u64 = 0x11;
const CKR_ATTRIBUTE_TYPE_INVALID: u64 = 0x12;
const CKR_FUNCTION_NOT_SUPPORTED: u64 = 0x54;
const CKR_MECHANISM_INVALID: u64 = 0x70;
const CKR_USER_TYPE_INVALID: u64 = 0x103;
const CKR_FUNCTION_REJECTED: u64 = 0x200;

const CKA_CLASS: u32 = 0;
const CKA_VALUE: u32 = 0x11;
const MAX_ATTRIBUTES: u32 = 64;

/// The calls that only ask, open or close, and those that go on with an operation whose start has been allowed. Encrypting and
/// decrypting in parts are not among them, since one use could then go on without end.
fn is_harmless(call: u32) -> bool {
    matches!(call, 1..=8 | 10..=13 | 19 | 23 | 27 | 28 | 30 | 34 | 38 | 39 | 41 | 43..=45 | 49..=51 | 64)
}

/// p11-kit passes most parameters as bytes, and the module would follow a pointer among them, as in AES-GCM's. These have
/// none, or are OAEP, which it encodes: RSA, DSA, digests, HMAC, ECDSA, EdDSA, and AES in the plain modes.
fn is_without_pointers(mechanism: u32) -> bool {
    matches!(mechanism, 1..=0x16 | 0x40..=0x47 | 0x210..=0x272 | 0x1041..=0x1046 | 0x1057 | 0x1081..=0x1086 | 0x108a)
}

/// A private key's numbers, which a module gives out unless the key is marked as sensitive, and templates, which hold
/// pointers.
fn is_withheld(attribute: u32) -> bool {
    matches!(attribute, 0x123..=0x128 | 0x4000_0211..=0x4000_0213)
}

/// Passes over one attribute of a search. Only those that name an object are known, since a search could test a guess of
/// any other, and since each type has its own encoding.
fn skip_searched(fields: &mut Fields) -> Option<()> {
    let (attribute, [is_valid], length) = (fields.number()?, fields.array()?, fields.number()?);
    let size = match attribute {
        // The class, and the types and category of certificates and keys.
        0 | 0x80 | 0x87 | 0x100 => fields.array::<8>()?.len(),
        // Whether it is a token's, private or trusted, and what it is for.
        1 | 2 | 0x86 | 0x104..=0x10c => fields.array::<1>()?.len(),
        // Its label, issuer, serial number, subject and id, and a public key's numbers.
        3 | 0x81 | 0x82 | 0x101 | 0x102 | 0x120 | 0x122 | 0x180 | 0x181 => fields.string()?.len(),
        _ => return None,
    };
    (is_valid == 1 && size == length as usize).then_some(())
}

fn receive(peer: &mut Peer) -> Result<(u32, Vec<u8>)> {
    let (code, options, size) = (peer.number()?, peer.number()?, peer.number()?);
    peer.bytes(options as usize)?;
    Ok((code, peer.bytes(size as usize)?))
}

fn send(peer: &mut Peer, code: u32, body: &[u8]) -> Result<()> {
    peer.to
        .write_all(&[&code.to_be_bytes()[..], &[0; 4], &counted(body)].concat())
}

fn ask(agent: &mut Peer, body: &[u8]) -> Result<Vec<u8>> {
    send(agent, 1, body).and_then(|()| Ok(receive(agent)?.1))
}

/// The value of one of an object's attributes, as the server encodes it.
fn attribute(agent: &mut Peer, [session, object]: [u64; 2], wanted: u32) -> Option<Vec<u8>> {
    let numbers = [1, wanted, 256].map(u32::to_be_bytes).concat();
    let handles = [session, object].map(u64::to_be_bytes).concat();
    let reply = ask(
        agent,
        &[
            &GET_ATTRIBUTE_VALUE.to_be_bytes()[..],
            &counted(b"uufA"),
            &handles,
            &numbers,
        ]
        .concat(),
    )
    .ok()?;
    // It ends in the call's result.
    let mut fields = Fields(reply.strip_suffix(&[0; 8])?);
    let (call, _types, _count, _attribute) = (
        fields.number()?,
        fields.string()?,
        fields.number()?,
        fields.number()?,
    );
    let ([is_valid], _length) = (fields.array()?, fields.number()?);
    (call == GET_ATTRIBUTE_VALUE && is_valid == 1).then(|| fields.0.into())
}

/// CKA_VALUE is a certificate's contents, but also a secret key itself.
fn may_read(mut fields: Fields, agent: &mut Peer) -> Option<bool> {
    let (handles, count) = (
        [fields.long()?, fields.long()?],
        fields.number().filter(|it| *it <= MAX_ATTRIBUTES)?,
    );
    let mut wants_value = false;
    for _ in 0..count {
        let (wanted, room) = (fields.number()?, fields.number()?);
        if is_withheld(wanted) || room as usize > MAX_MESSAGE {
            return Some(false);
        }
        wants_value |= wanted == CKA_VALUE;
    }
    Some(
        !wants_value
            || matches!(
                Fields(&attribute(agent, handles, CKA_CLASS)?).long()?,
                1 | 2
            ),
    )
}

/// A handle means nothing outside its connection, so the owner is told the key's id, as a PKCS #11 URI has it.
fn name_of(agent: &mut Peer, handles: [u64; 2]) -> Option<String> {
    let [label, id] = [("object", 3), ("id", 0x102)].map(|(name, wanted)| {
        let spell = |byte: &u8| match byte.is_ascii_alphanumeric() && name == "object" {
            true => char::from(*byte).to_string(),
            false => format!("%{byte:02x}"),
        };
        let value = attribute(agent, handles, wanted)?;
        Some(format!(
            "{name}={}",
            String::from_iter(
                Fields(&value)
                    .string()
                    .unwrap_or_default()
                    .iter()
                    .map(spell)
            )
        ))
    });
    Some(format!("pkcs11:{};{}", label?, id?))
}

/// The session and key of a connection's latest use, and that key's name, for which a server that signs again and again
/// need not be asked each time.
type Latest = Option<([u64; 2], String)>;

/// The error for a request that is not passed on. None if it is malformed.
fn judge(
    body: &[u8],
    agent: &mut Peer,
    latest: &mut Latest,
    owner: &dyn Owner,
) -> Option<std::result::Result<(), u64>> {
    let mut fields = Fields(body);
    let (call, _types) = (fields.number()?, fields.string()?);
    let refuse = |what: String, error| {
        owner.note_refusal(&what);
        Some(Err(error))
    };
    // After any other, such as a logout, the handle may stand for another key.
    if !matches!(call, SIGN_INIT | SIGN) {
        *latest = None;
    }
    match call {
        _ if is_harmless(call) => {}
        // The security officer could set the user's PIN.
        LOGIN => {
            if let (_session, user @ (0 | 3..)) = (fields.long()?, fields.long()?) {
                return refuse(
                    format!("a login of kind {}", user.min(3)),
                    CKR_USER_TYPE_INVALID,
                );
            }
        }
        GET_ATTRIBUTE_VALUE => {
            if may_read(fields, agent) != Some(true) {
                return refuse("reading a secret attribute".into(), CKR_ATTRIBUTE_SENSITIVE);
            }
        }
        FIND_OBJECTS_INIT => {
            let (_session, count) = (fields.long()?, fields.number()?);
            if count > MAX_ATTRIBUTES || (0..count).any(|_| skip_searched(&mut fields).is_none()) {
                return refuse(
                    "a search by another attribute".into(),
                    CKR_ATTRIBUTE_TYPE_INVALID,
                );
            }
        }
        ENCRYPT_INIT | DECRYPT_INIT | SIGN_INIT | VERIFY_INIT | DIGEST_INIT => {
            let (session, mechanism) = (fields.long()?, fields.number()?);
            if !is_without_pointers(mechanism) {
                return refuse(
                    format!("the mechanism {mechanism:#x}"),
                    CKR_MECHANISM_INVALID,
                );
            }
            let action = match call {
                ENCRYPT_INIT => "encrypt",
                DECRYPT_INIT => "decrypt",
                SIGN_INIT => "sign",
                _ => return Some(Ok(())),
            };
            let handles = [session, key_after_parameter(mechanism, fields)?];
            *latest = (latest.take().filter(|it| it.0 == handles))
                .or_else(|| Some((handles, name_of(agent, handles)?)));
            let is_permitted = latest
                .as_ref()
                .is_some_and(|(_, name)| owner.permits(action, name));
            return Some(is_permitted.then_some(()).ok_or(CKR_FUNCTION_REJECTED));
        }
        _ => {
            return refuse(
                format!("call {}", call.min(0xff)),
                CKR_FUNCTION_NOT_SUPPORTED,
            );
        }
    }
    Some(Ok(()))
}

/// The key that the server will take, which follows the mechanism's parameter and ends the call.
fn key_after_parameter(mechanism: u32, mut fields: Fields) -> Option<u64> {
    const OAEP: u32 = 9;
    const PSS: u32 = 0xd;
    let skip_bytes = |fields: &mut Fields| match fields.number()? {
        u32::MAX => Some(()),
        count => fields.0.split_off(..count as usize).map(drop),
    };
    match mechanism {
        PSS => _ = fields.array::<24>()?,
        OAEP => fields.array::<24>().and_then(|_| skip_bytes(&mut fields))?,
        _ => skip_bytes(&mut fields)?,
    }
    fields.long().filter(|_| fields.0.is_empty())
}

pub fn relay(client: &mut Peer, agent: &mut Peer, owner: &dyn Owner) -> Result<()> {
    client.bytes(1)?;
    agent.to.write_all(&[VERSION])?;
    client.to.write_all(&agent.bytes(1)?)?;
    let mut latest = None;
    loop {
        let (code, body) = receive(client)?;
        let reply = match judge(&body, agent, &mut latest, owner)
            .unwrap_or(Err(CKR_FUNCTION_NOT_SUPPORTED))
        {
            Ok(()) => ask(agent, &body)?,
            Err(error) => [&[0; 4][..], &counted(b"u"), &error.to_be_bytes()].concat(),
        };
        send(client, code, &reply)?;
    }
}
