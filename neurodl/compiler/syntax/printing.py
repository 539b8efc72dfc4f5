"""Prints an atom in a canonical form, which is the name of an atom query in the output."""

from neurodl.compiler.syntax import tree


def format_node(node: tree.SyntaxNode) -> str:
    """Put `, ` between arguments, spaces around binary operators, and parentheses around each operation."""
    match node:
        case tree.AtomNode() | tree.CallNode():
            return f"{node.name}({', '.join(map(format_node, node.args))})"
        case tree.ArgumentNode(name=tree.Name() as name):
            return f"{name.text} = {format_node(node.value)}"
        case tree.Membership():
            elements = ", ".join(map(format_node, node.elements))
            return f"({format_node(node.subject)} {'not in' if node.is_negated else 'in'} [{elements}])"
        case tree.New():
            return f"new {format_node(node.term)}"
        case tree.Binary():
            return f"({format_node(node.left)} {node.operator} {format_node(node.right)})"
        case tree.Unary():
            return f"({node.operator}{format_node(node.operand)})"
        case tree.Cast():
            return f"({format_node(node.operand)} as {node.type.text})"
        case tree.Conditional():
            return "(if {} then {} else {})".format(*map(format_node, (node.condition, node.then, node.otherwise)))
    return node.span.text
