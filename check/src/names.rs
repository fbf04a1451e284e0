//! Enums whose values have a name in dumps, in JSON and on the command line.

/// Whether two spellings differ only in case, `_` and `-`.
pub(crate) fn same_name(a: &str, b: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = u8> {
        let kept = text.bytes().filter(|byte| !matches!(byte, b'_' | b'-'));
        kept.map(|byte| byte.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

/// Declares an enum that prints as the first spelling of each value and parses from any.
macro_rules! named {
    (
        $(#[$meta:meta])*
        $vis:vis enum $type:ident as $what:literal {
            $($(#[$doc:meta])* $value:ident = $name:literal $(| $alias:literal)*,)*
        }
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[non_exhaustive]
        $vis enum $type {
            $(#[doc = concat!("`", $name, "`.")] $(#[$doc])* $value,)*
        }

        impl $type {
            pub(crate) const ALL: &[Self] = &[$(Self::$value),*];

            /// The name that is printed and stored.
            $vis fn name(self) -> &'static str {
                match self {
                    $(Self::$value => $name,)*
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name())
            }
        }

        impl std::str::FromStr for $type {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                match text {
                    $($name => return Ok(Self::$value),)*
                    _ => {}
                }
                let same_name = |name: &&str| $crate::names::same_name(name, text.trim());
                $(if [$name $(, $alias)*].iter().any(same_name) {
                    return Ok(Self::$value);
                })*
                let known: Vec<_> = Self::ALL.iter().map(|value| value.name()).collect();
                let text = $crate::error::excerpt(text);
                $crate::error::bail!("unknown {} `{text}`; use {}", $what, known.join(", "))
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.serialize_str(self.name())
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }
    };
}
