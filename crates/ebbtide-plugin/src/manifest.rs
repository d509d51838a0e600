//! What a plugin says of itself.

use std::fmt;

use ebbtide_proto::TransportConfig;
use ebbtide_proto::extension::{self, Anchor, Definition, Fault, Field, Operation};
use serde::{Deserialize, Deserializer, de};

use crate::limits::{DEFAULT_FUEL, HOOKS, SETTINGS};
use crate::{LoadError, SettingError, module};

/// The TOML in a plugin's `ebbtide-manifest` section.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Manifest {
    /// The version of the plugin interface.
    pub abi: u32,
    /// Up to 64 lower-case letters, digits, dots, dashes and underscores.
    pub name: String,
    /// The plugin's own version.
    #[serde(default)]
    pub version: String,
    /// One line on what it does.
    #[serde(default)]
    pub description: String,
    /// If it changes the wire, the identifier that both ends must offer.
    pub wire: Option<String>,
    /// The most fuel that one call uses. An instruction takes about one unit.
    #[serde(default = "default_fuel")]
    pub fuel: u64,
    /// The most memory that an instance uses, in bytes.
    #[serde(default = "default_memory")]
    pub memory: u64,
    /// What it needs that is denied unless granted.
    #[serde(default)]
    pub permissions: Vec<Permission>,
    /// The fields that it reads.
    #[serde(default, deserialize_with = "fields")]
    pub reads: Vec<Field>,
    /// The fields that it writes.
    #[serde(default, deserialize_with = "fields")]
    pub writes: Vec<Field>,
    /// The operations of other plugins that it calls.
    #[serde(default)]
    pub calls: Vec<String>,
    /// Its entry points.
    pub hooks: Vec<Hook>,
    /// What a user can set. The values are the arguments of `init`, in this order.
    #[serde(default)]
    pub settings: Vec<Setting>,
}

/// Something that a plugin may do only if a [`Policy`](crate::Policy) grants it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Permission {
    /// See the plaintext of packets, the application's data included.
    ReadPayloads,
    /// Have frames processed as if the peer had sent them, and declare ours delivered.
    InjectPayloads,
}

/// One entry point, and where it is attached.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(try_from = "HookText")]
#[non_exhaustive]
pub struct Hook {
    /// The operation.
    pub operation: Operation,
    /// The anchor.
    pub anchor: Anchor,
    /// The exported function.
    pub export: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HookText {
    operation: String,
    parameter: Option<u64>,
    anchor: String,
    export: String,
}

/// A number within bounds, or one of some words, which the plugin sees as its index.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Setting {
    /// Its name.
    pub name: String,
    /// The words, if it is not a number.
    #[serde(default)]
    pub choices: Vec<String>,
    /// The value that it has unless set.
    #[serde(default)]
    pub default: u64,
    /// The least number.
    #[serde(default)]
    pub min: u64,
    /// The greatest number.
    #[serde(default = "default_max")]
    pub max: u64,
}

impl Manifest {
    /// Checks a plugin file as far as that can be done without compiling it, and returns its
    /// manifest.
    pub fn of(plugin: &[u8]) -> Result<Self, LoadError> {
        let manifest = Self::parse(module::manifest_text(plugin)?)?;
        module::check(plugin, &manifest)?;
        Ok(manifest)
    }

    fn parse(text: &str) -> Result<Self, LoadError> {
        #[derive(Deserialize)]
        struct Versioned {
            abi: u32,
        }
        let invalid = |error: toml::de::Error| {
            let before = error.span().and_then(|span| text.get(..span.start));
            let line = before.unwrap_or_default().matches('\n').count() + 1;
            LoadError::Manifest(format!("line {line}: {}", error.message()))
        };
        // A later version may have keys that this one would stumble over.
        let Versioned { abi } = toml::from_str(text).map_err(invalid)?;
        if abi != extension::VERSION {
            return Err(LoadError::Abi(abi));
        }
        let manifest: Self = toml::from_str(text).map_err(invalid)?;
        manifest.check_text().map_err(LoadError::Manifest)?;
        manifest.check_hooks().map_err(LoadError::Manifest)?;
        Ok(manifest)
    }

    /// All that may be shown to a user, or sent to a peer, is short and plain.
    fn check_text(&self) -> Result<(), String> {
        let operations = self.hooks.iter().map(|hook| hook.operation.name());
        let of_settings = self.settings.iter().flat_map(|setting| {
            let words = std::iter::once(&setting.name).chain(&setting.choices);
            words.map(String::as_str)
        });
        let calls = self.calls.iter().map(String::as_str);
        let mut names = operations.chain(of_settings).chain(calls);
        if let Some(bad) = names.find(|name| !is_name(name)) {
            return Err(format!("\"{bad}\" is not a valid name"));
        }
        if !is_name(&self.name) {
            return Err("a name is up to 64 of a-z, 0-9, dots, dashes and underscores".into());
        }
        let exports = self.hooks.iter().map(|hook| &hook.export);
        let texts = [&self.version, &self.description].into_iter();
        let is_plain = |c: char| c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric();
        let is_line = |text: &String| text.len() <= 200 && text.chars().all(is_plain);
        if !texts.chain(exports).chain(&self.wire).all(is_line) {
            return Err("each text must be one plain line of up to 200 bytes".into());
        }
        if self.settings.len() > SETTINGS {
            return Err(format!("it has over {SETTINGS} settings"));
        }
        for (at, Setting { name, .. }) in self.settings.iter().enumerate() {
            if self.settings[..at].iter().any(|other| other.name == *name) {
                return Err(format!("it has two settings called {name}"));
            }
        }
        match self.settings.iter().find(|s| !s.takes(s.default)) {
            Some(setting) => Err(format!("the default of {} is out of range", setting.name)),
            None => Ok(()),
        }
    }

    fn check_hooks(&self) -> Result<(), String> {
        use Operation::*;
        if self.hooks.len() > HOOKS {
            return Err(format!("it has over {HOOKS} hooks"));
        }
        if let Some(field) = self.writes.iter().find(|field| !field.is_writable()) {
            return Err(format!("{field} cannot be written"));
        }
        for hook in &self.hooks {
            let (operation, replaces) = (&hook.operation, hook.anchor == Anchor::Replace);
            let needs: &[_] = match operation {
                PayloadSent | PayloadReceived => &[Permission::ReadPayloads],
                // It sees the frames that follow its own, and its own could hide others.
                ParseFrame(_) if replaces => {
                    &[Permission::ReadPayloads, Permission::InjectPayloads]
                }
                _ => &[],
            };
            if let Some(lacking) = needs.iter().find(|need| !self.permissions.contains(need)) {
                return Err(format!("{operation} needs the permission {lacking}"));
            }
            let is_frame = matches!(operation, ParseFrame(_) | ProcessFrame(_) | WriteFrame(_));
            if is_frame && replaces && self.wire.is_none() {
                return Err(format!("{operation} changes the wire, so it needs `wire`"));
            }
        }
        let idle = Definition::new(&self.name, || Err(Fault::new("it is only being checked")));
        let added = TransportConfig::default()
            .extension(self.add_hooks(idle))
            .map(drop);
        added.map_err(|error| error.to_string())
    }

    pub(crate) fn add_hooks(&self, definition: Definition) -> Definition {
        self.hooks.iter().fold(definition, |definition, hook| {
            definition.hook(hook.operation.clone(), hook.anchor)
        })
    }
}

impl Setting {
    fn takes(&self, value: u64) -> bool {
        match self.choices.len() {
            0 => (self.min..=self.max).contains(&value),
            choices => value < choices as u64,
        }
    }

    pub(crate) fn parse(&self, text: &str) -> Result<u64, SettingError> {
        let index = self.choices.iter().position(|choice| choice == text);
        let value = match self.choices.is_empty() {
            true => text.parse().ok().filter(|value| self.takes(*value)),
            false => index.map(|index| index as u64),
        };
        value.ok_or_else(|| SettingError(format!("\"{text}\" is no value for {self}")))
    }
}

/// `code=rlc|xor (default rlc)` or `repair=1..16 (default 5)`.
impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            choices,
            default,
            min,
            max,
        } = self;
        match choices.get(*default as usize) {
            Some(word) => write!(f, "{name}={} (default {word})", choices.join("|")),
            None => write!(f, "{name}={min}..{max} (default {default})"),
        }
    }
}

impl Permission {
    /// The permission that is displayed as `name`.
    pub fn from_name(name: &str) -> Option<Self> {
        let all = [Self::ReadPayloads, Self::InjectPayloads];
        all.into_iter().find(|one| one.to_string() == name)
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ReadPayloads => "read-payloads",
            Self::InjectPayloads => "inject-payloads",
        })
    }
}

impl TryFrom<HookText> for Hook {
    type Error = String;

    fn try_from(text: HookText) -> Result<Self, String> {
        let HookText {
            operation: name,
            anchor,
            ..
        } = &text;
        let unknown = || match (text.parameter, Operation::from_name(name, Some(0))) {
            (None, Some(_)) => format!("{name} needs a parameter"),
            (Some(_), _) => format!("no operation \"{name}\" takes a parameter"),
            (None, None) => format!("there is no operation \"{name}\"; a new one has a dot"),
        };
        Ok(Self {
            operation: Operation::from_name(name, text.parameter).ok_or_else(unknown)?,
            anchor: Anchor::from_name(anchor).ok_or_else(|| {
                format!("the anchors are pre, replace, post and external, not \"{anchor}\"")
            })?,
            export: text.export,
        })
    }
}

fn is_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    name.len() <= 64
        && name.starts_with(is_plain)
        && name.chars().all(|c| is_plain(c) || "._-".contains(c))
}

fn fields<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<Field>, D::Error> {
    let field = |name: String| {
        let unknown = || de::Error::custom(format!("there is no field \"{name}\""));
        Field::from_name(&name).ok_or_else(unknown)
    };
    Vec::deserialize(from)?.into_iter().map(field).collect()
}

fn default_fuel() -> u64 {
    DEFAULT_FUEL
}

fn default_memory() -> u64 {
    module::PAGE
}

fn default_max() -> u64 {
    u32::MAX.into()
}
