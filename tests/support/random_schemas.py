"""Random schemas in which keywords collide far more often than in real ones."""

NAMES = "abc"
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
VALUES = [None, True, False, 0, 1, 2, -1, 1.5, "a", "b", "", "ab", "1", "true", [], [1], {"a": 1}, {}]
PATTERNS = ["a", "^a", "b$", '^[^"]*$', "^(?!a)", "^[ab]+$"]
BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")]
ONE_SCHEMA = [
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
    *("items", "contains", "unevaluatedItems", "not"),
]


def random_schema(rng, depth=3):
    if rng.random() < 0.05:
        return rng.random() < 0.7
    schema = {}
    for _ in range(rng.choice([1, 1, 2, 2, 3, 4])):
        schema |= _applicator(rng, depth - 1) if depth and rng.random() < 0.5 else _assertion(rng)
    return schema


def _assertion(rng):
    return rng.choice(
        [
            *[{"type": rng.sample(TYPES, rng.choice([1, 1, 2]))}] * 3,
            {"enum": rng.sample(VALUES, rng.randint(1, 4))},
            {"const": rng.choice(VALUES)},
            *[{rng.choice(BOUNDS): rng.choice([0, 1, -1, 2.5, 10, -0.25, 107])}] * 2,
            {"multipleOf": rng.choice([1, 2, 3, 0.5, 0.25])},
            *[{rng.choice(COUNTS): rng.randint(0, 3)}] * 4,
            {"pattern": rng.choice(PATTERNS)},
            *[{"required": rng.sample(NAMES, rng.randint(1, 2))}] * 2,
            {"dependentRequired": {rng.choice(NAMES): [rng.choice(NAMES)]}},
            {"uniqueItems": True, "items": {"enum": [1, 2, "a"]}},
        ]
    )


def _applicator(rng, depth):
    def by_name(names):
        return {name: random_schema(rng, depth) for name in rng.sample(names, rng.randint(1, 2))}

    match rng.choice([*["properties"] * 4, *["one"] * 6, *["list"] * 5, "dependent", "patterns", "if", "recursion"]):
        case "properties":
            return {"properties": by_name(NAMES)}
        case "dependent":
            return {"dependentSchemas": by_name(NAMES)}
        case "patterns":
            return {"patternProperties": by_name(["^a", "b", "^.$"])}
        case "one":
            return {rng.choice(ONE_SCHEMA): random_schema(rng, depth)}
        case "list":
            keyword = rng.choice(["prefixItems", "allOf", "anyOf", "oneOf", "oneOf"])
            return {keyword: [random_schema(rng, depth) for _ in range(rng.randint(1, 3))]}
        case "if":
            return {keyword: random_schema(rng, depth) for keyword in ("if", "then", "else")[: rng.randint(2, 3)]}
        case _:
            return {"properties": {"again": {"$ref": "#", **rng.choice([{}, {"type": "object"}])}}}
