"""A help desk that embeds neurodl: a model reads each ticket, and rules decide who gets it.

python examples/embedding.py                                        # the default local model
python examples/embedding.py HuggingFaceTB/SmolLM2-360M-Instruct    # or any other
"""

import sys

import neurodl

ROUTING = """
@gpt(
    "Ticket: {{text}}\\nTopic: {{topic}}",
    choices = ["billing", "delivery", "login"],
    examples = [
        ("The courier left my box in the rain", "delivery"),
        ("My password no longer works", "login"),
        ("Why is this month's invoice higher?", "billing"),
    ],
)
type topic(bound text: String, free topic: String)

type ticket(id: i32, text: String), owner(topic: String, team: String)

rel suggested(id, team) = ticket(id, text) and topic(text, t) and owner(t, team)
rel confidence(id, team, p) = (p, team) := probability(team: suggested(id, team))
rel routed(id, team) = confidence(id, team, p) and p >= 0.6

// Whatever the model is unsure of goes to a person.
rel queue(id, team) = routed(id, team)
rel queue(id, "triage") = ticket(id, _) and not routed(id, _)

query queue
"""
OWNERS = [("billing", "finance"), ("delivery", "warehouse"), ("login", "security")]


class HelpDesk:
    def __init__(self, model=None):
        # Compile once. The program is immutable, so any number of threads may run it.
        self._program = neurodl.compile(ROUTING, model=model)

    def route_tickets(self, tickets: dict[int, str]) -> dict[int, str]:
        result = self._program.run({"ticket": list(tickets.items()), "owner": OWNERS})
        return dict(list(result["queue"]))


def main() -> None:
    tickets = {
        1: "I was charged twice for one order",
        2: "My parcel has not arrived after two weeks",
        3: "I cannot sign in to my account",
    }
    try:
        teams = HelpDesk(*sys.argv[1:2]).route_tickets(tickets)
    except neurodl.Error as error:
        sys.exit(str(error))
    for ticket_id, team in teams.items():
        print(f"{team:10} {tickets[ticket_id]}")


if __name__ == "__main__":
    main()
