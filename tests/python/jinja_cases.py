"""Templates to hold against jinja2. Where that fails, gander must fail too."""

VARIABLES = {
    "messages": [
        {"role": "system", "content": " Be brief.\u2003"},
        {"role": "user", "content": 'Où est "l\'oie" 🦆?\n\n<b>&\\\x01'},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [
                {"function": {"name": "find", "arguments": {"z": 1.0, "a": [True, None, 1e-05]}}}
            ],
        },
        {"role": "tool", "content": "<think>\nhm\n</think>\n\n3 geese"},
        {"role": "user", "content": [{"type": "text", "text": "More"}, {"type": "image"}]},
    ],
    "schema": {
        "type": "object",
        "properties": {
            "where": {"type": "string", "enum": ["lake", "sky"]},
            "Flocks": {"type": "array", "items": {"type": "object", "properties": {}}},
        },
        "required": ["where"],
    },
    "birds": [{"name": "b", "n": 2}, {"name": "A", "n": 2}, {"name": "C", "n": 0}, {"name": "a"}],
    "s": "  Grey-lag göose, it's  ÉTÉ\n",
    "n": [3, 1, 2],
    "nothing": None,
}

# One to a line, each printed in a template of its own.
EXPRESSIONS = r"""
1, 2.50, 1e3, 1_000, 0x1f, 0b11, 0o17, 1e16, 1e15, 0.0001, 1e-5, 0.1 + 0.2, -0.0, 1.5e300, 100.0
true, True, none, None, false, (), (1,), [], {}, [1, 2,], {'a': {'b': 1}}, {1: 2, 1: 3}
'a' "b" 'c', '\x41\u00e9\U0001f986\101\0\q\n\t\\\'', "it's", 'say "it\'s"', '\u200b\xa0\x7f'
7 // 2, -7 // 2, 7 % -3, -7 % 3, 7 / 2, 4 / 2, 7.5 // 2, -7.5 % 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2
-2 ** 2, - -1, +1, -n[0] | abs, 1 + 2 * 3 ~ '' if false else 0, 2 * 3 ~ 4, true + true
'ab' * 2, 2 * [0], 'a' * -1, [1] + [2], (1,) + (2,), 1 ~ none ~ missing ~ [1.0]
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0 == true, 'a' < 'b', 'é' > 'z', [1, 2] < [1, 3], 2 <= 2, 2 >= 3
[1] == (1,), {'a': 1, 'b': 2} == {'b': 2, 'a': 1}, missing == missing, none != missing, '1' == 1
'oo' in 'goose', 1 in n, 4 not in n, 'type' in schema, 1 in missing, not 1 in n, '' in ''
0 or '' or 'x', 1 and [] and 2, none or none, not [], not {}, missing or 'y', 'a' if 0
'a' if 0 else 'b' if 0 else 'c', ('a' if 0) is defined, 1 or 1 // 0, 0 and nothing.x.y
n[0], n[-1], n[3], n[-4], n.0, [[1, 2]].0.1, n['x'], s[12], s[-2], nothing.x, nothing[0], n[true]
n[1:], n[:-1], n[::-1], n[5:], n[-9:2], n[::2], n[2:0:-1], n[:0], n[none:none], n[9:-9:-2], [][1:]
s[2:6], s[::-1], s[-4:], s[11:14], s[3:1], s[1::3], ''[::-1], (1, 2)[1:]
schema.type, schema['type'], schema.items is callable, schema.properties.Flocks['items']
schema.get('x'), schema.get('x', 1), schema.get('type'), schema.keys() | list, schema.copy().type
schema.properties.where.values() | list, {'a': 1}.items() | list, n.index(2), n.count(1)
s.strip(), s.lstrip(), s.rstrip('\nÉ'), s.strip(' G'), '\x1c\u3000a\x85'.strip(), s.strip('')
s.split(), s.split(' '), s.split(none, 1), s.rsplit(none, 1), s.split('-', 0), ''.split(), ' '.split(' ')
'a::b::c'.rsplit('::', 1), 'a,b'.split(sep=',', maxsplit=1), 'aaa'.rsplit('aa'), 'a b '.split(none, 2)
s.partition(','), s.rpartition(' '), s.partition('#'), s.rpartition('#')
'a\r\nb\n\nc\u2028d\n'.splitlines(), 'a\r\nb'.splitlines(true), ''.splitlines()
s.startswith('  G'), s.endswith(('x', '\n')), s.startswith('G', 2), s.endswith(''), ''.endswith('a')
s.find('ose'), s.find('#'), s.rfind(' '), s.find('e', 6), s.index('É'), s.count('e'), 'ab'.count('')
s.replace('e', 'EE'), s.replace(' ', '', 3), 'aé'.replace('', '-'), 'aaa'.replace('aa', 'a')
s.upper(), s.lower(), s.title(), 'éCOLE x'.capitalize(), s | title, s | upper, 'Straße' | upper, 1 | lower
'a1'.isalnum(), 'a1'.isalpha(), '12'.isdigit(), ''.isdigit(), ' \n'.isspace(), 'a1'.islower(), '1'.isupper()
'ab'.removeprefix('a'), 'ab'.removesuffix('b'), 'ab'.removesuffix('c'), '-'.join(['a', 'b']), ','.join('é1')
'é'.ljust(3), 'a'.rjust(3, '*'), 'a'.center(4), 'ab'.center(5), '-1'.zfill(4), 'a' | center(6)
'{} {}'.format(1, 'a'), '{1}{0}{k}{{}}'.format(1, [2], k=none), '{!r:>6}|{:*^5}|{:4}'.format('a', 'b', 7)
'{:.2f} {:03d} {:+d} {:x} {:.1s} {:6}|{:6}'.format(2.675, -7, 7, 255, 'éa', 1.5, 'a')
'%s %d%% %5.1f %-3s| %03d %r %x' % ('a', 2.9, 1.25, 'b', -5, 'c', 255), '%s' % n, '%(a)s' % {'a': 1}
'%s-%s' | format(1, 'b'), '%(a)d' | format(a=1), '%e %g' % (1234.5, 0.00001)
messages | tojson
schema | tojson(indent=2), [[], {}] | tojson(indent=1), n | tojson(indent='\t'), n | tojson(indent=0)
schema | tojson(sort_keys=true, separators=(',', ':')), messages[1] | tojson(ensure_ascii=true)
{1: 2, none: 1.0, true: (1,), 2.5: 'x'} | tojson, 'é\x7f' | tojson(true), nothing | tojson
messages | string, messages[2] ~ '', namespace(a=1), dict(a=1, b=2), dict({'a': 1}, b=2), dict([('a', 1)])
s | trim, s | trim(' \nG'), nothing | trim, missing | trim, n | trim, s | length, schema | count
missing | length, missing | list, missing | default('d'), '' | d('d'), '' | d('d', true), missing | d
nothing | default(1), nothing | default(1, boolean=true), missing | string, missing | items | list
n | first, n | last, s | first, s | last, [] | first, schema | first, 'abc' | list, schema | list
n | sort, n | sort(reverse=true), ['b', 'A', 'a'] | sort, ['b', 'A'] | sort(case_sensitive=true)
birds | sort(attribute='name'), birds[:3] | sort(attribute='n', reverse=true), n | reverse | list, s | reverse
schema.properties | dictsort, {'a': 2, 'B': 1} | dictsort(true), {'a': 2, 'b': 1} | dictsort(by='value')
n | min, n | max, [] | max, birds[:3] | max(attribute='n'), n | sum, birds[:3] | sum('n', start=0.5)
birds | map(attribute='name') | unique | list, birds | map(attribute='n', default=9) | list
n | map('string') | join('+'), birds | join(', ', 'name'), ['a '] | map('replace', 'a', 'b') | map('trim') | list
messages[2].tool_calls | map(attribute='function.arguments.a.0') | list, n | join, nothing | map('x') | list
n | select('odd') | list, n | reject('gt', 1) | list, [0, 1, ''] | select | list, n | select('in', [1]) | list
birds | selectattr('n') | list, birds | rejectattr('n', 'defined') | list, nothing | selectattr('a') | list
messages | selectattr('role', 'equalto', 'user') | list | length, n | select('==', 2) | first
'yes' if n | select('gt', 9) else 'no', n | batch(2) | list, n | batch(2, 0) | list
'12' | int, ' 1.9 ' | int, 'x' | int, 'x' | int(7), -1.9 | int, 'ff' | int(base=16), nothing | int, true | int
'1.5' | float, 2 | float, 'x' | float, 2.5 | round, 2.675 | round(2), 7 | round, 2.1 | round(0, 'ceil'), -1.5 | abs
1250 | round(-2), 2.19 | round(1, 'floor'), 'a b, c_d' | wordcount, 1 | replace(1, 2)
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> '), '' | indent(first=true)
'the quick brown fox' | truncate(12), 'the quick brown fox' | truncate(9, true, '~', 0), 'abc' | truncate(3)
messages[1].content | e
'<' + ('<' | safe) + '"'
'<' ~ ('<' | safe) ~ ('&' | e | e) ~ (('a' | safe | trim | string) + '>') ~ (n | safe is escaped)
range(3) | list, range(1, 3) | list, range(5, 0, -2) | list, range(0) | list, range(4)[-1], range(*[1, 2]) | list
4 is even, 4 is odd, 9 is divisibleby 3, 9 is not divisibleby(2), 1 is in n, 'a' is lower, 'a' is upper
1 is eq 1, 1 is ne(1), 1 is lt 2, 1 is ge 2, nothing is sameas none, 0 is sameas false, not 1 is none
strftime_now('%Y') | int > 2000, strftime_now('%%|%d %b') | length, strftime_now is defined
tools, documents, add_generation_prompt, bos_token is defined
missing.x
missing[0]
missing + 1
missing()
missing | tojson
missing | int
'a' + 1
'a' + nothing
[1] + (1,)
1 < 'a'
1 // 0
1.0 % 0
-'a'
1 in 'a'
'a' in nothing
nothing | length
nothing[1:]
n[::0]
n | items | list
n.append(1)
schema.update({})
s.split('')
s.index('#')
','.join(n)
'%s %s' % 1
'%s' % (1, 2)
'%d' % 'a'
'{} {}'.format(1)
s | trim(1, 2)
s | tojson(colour=1)
range(100001)
range(1.5)
s | no_such_filter
s is no_such_test
1 +
(1
[1 2]
'open
a b
1 ? 2
'\xz'
""".strip().splitlines()  # noqa: E501

STATEMENTS = [
    """{% for v in [missing, none, true, 0, 1.5, 'a', [], {}, range, namespace()] %}
    {{ [v is defined, v is none, v is boolean, v is true, v is false, v is integer, v is float,
        v is number, v is string, v is mapping, v is sequence, v is iterable] | map('int') | join }}
    {% endfor %}""",
    """{% for x in n %}{{ x, loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,
    loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b'), loop['depth'] }}
    {% endfor %}""",
    "{% for b in birds %}{{ loop.changed(b.n) }}{% endfor %}",
    "{% for x in n if x > 1 %}{{ x }}{{ loop.last }}{% else %}none{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for c in 'éa' %}{{ c }},{% endfor %}",
    "{% for x in nothing %}{% endfor %}",
    "{% for k, v in schema | items %}{{ k }}{% endfor %}{% for k in schema %}{{ k }}{% endfor %}",
    "{% for (a, b), c in [((1, 2), 3)] %}{{ a + b + c }}{% endfor %}{% set a, b = 1, 2 %}{{ b }}",
    "{% set a, b = n %}",
    """{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 4 %}{% break %}{% endif %}
    {% for y in n %}{{ loop.index }}{% break %}{% endfor %}{{ x }}{{ loop.index }}{% endfor %}""",
    "{% for x in n %}{% break %}{% else %}else{% endfor %}",
    "{% set v = 0 %}{% for x in n %}{{ v }}{% set v = x %}{{ v }}{% endfor %}{{ v }}{{ x }}",
    "{% if n %}{% set v = 1 %}{% endif %}{{ v }}{% set n = n[1:] %}{{ n }}",
    "{% set ns = namespace(t=0) %}{% for x in n %}{% set ns.t = ns.t + x %}{% endfor %}{{ ns.t }}",
    "{% set schema.x = 1 %}",
    "{% set a = 'x' + 'y' %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a, b, c, b + b, b + c }}",
    "{% set t %} a{{ n[0] }} {% endset %}[{{ t }}]{% set u | trim | upper %} b {% endset %}{{ u }}",
    "{% filter upper | replace('A', '-') %}ab{{ s }}{% endfilter %}",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a, b }}{% endwith %}{{ a, b }}",
    "a{% generation %}\n b{% set q = 1 %}{% endgeneration %}{{ q }}",
    """{% for x in [1, [2, [3]], 4] recursive %}{{ loop.depth }}
    {%- if x is iterable %}({{ loop(x) }}){% else %}={{ x }}{% endif %}{% endfor %}""",
    """{% macro m(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{{ late }}{{ x }}{% endmacro %}
    {% set late = 'L' %}
    {% for x in [1] %}{{ m(1) + m(1, c=3) + m(b=2) + m(**{'a': 5}) }}{% endfor %}
    """,
    "{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, 3, k=4) }}{{ m(a=1) }}",
    """{% macro m(t) %}<{{ t }}>{{ caller(1) }}{% endmacro %}
    {% call(x) m('b') %}{{ x }}{{ n }}{% endcall %}""",
    """{%- macro describe(node, depth=0) -%}
      {{- node.type | upper -}}
      {%- for name, child in node.get('properties', {}) | dictsort %}

        {{ '  ' * depth ~ name ~ ('' if name in node.required else '?') }}: {{ describe(child) }}
      {%- endfor -%}
      {%- if 'items' in node %}[{{ describe(node['items'], depth + 1) }}]{% endif -%}
    {%- endmacro -%}
    {{ describe(schema) }}""",
    "{% if false %}{{ s | no_such_filter }}{% endif %}fine",
    "{% if n: %}a{% else: %}b{% endif %}{{ {'a': {'b': '}}'}}.a.b }}{{ '{% x %}' }}{ {# } #}",
    "a\r\n{% if n %}\r\nb\rc{{ 'd\r\ne' }}{% endif %}\r\n\r\n",
    "{{ 'a\\\nb' }}\n",
    "{% set é = 1 %}{{ é }}",
    "{{ raise_exception('No ' ~ n) }}",
    "{% if n %}",
    "{% for x in n %}{% endif %}",
    "{% endfor %}",
    "{% fly %}",
    "{% break %}",
    "{# open",
    "{% raw %}open",
    "{{ n",
    "{{ }}",
    "{% macro m(1) %}{% endmacro %}",
]
