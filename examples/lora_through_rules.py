"""Fine-tune a language model to classify tickets, supervised only by the total handling time of pairs of tickets.

pip install 'neurodl[adapters]'
python examples/lora_through_rules.py OUTPUT_DIRECTORY    # where the adapter is saved
"""

import random
import sys
from pathlib import Path

import torch

import neurodl
from neurodl.nn import Lora, Module

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINUTES = {"billing": 5, "delivery": 10, "login": 20}
RULES = """
@gpt("Ticket: {{text}}\\nTopic: {{topic}}", choices = ["billing", "delivery", "login"]ADAPTER)
type topic_of(bound text: String, topic: String)
type ticket(id: i32, text: String), minutes(topic: String, count: i32)

rel topic(i, k) = ticket(i, t) and topic_of(t, k)
rel shift(m + n) = topic(0, a) and minutes(a, m) and topic(1, b) and minutes(b, n)
"""
# Synthetic tickets. Every second ticket is held out.
TICKETS = {
    "billing": """
        I was charged twice. | Why is my total so high? | Please refund my money. |
        The invoice has a wrong sum. | My card was declined. | I never agreed to this fee. |
        Can I pay next month? | The discount was not applied. | I need a receipt for taxes. |
        You took too much from my bank. | The price went up again. | Stop the monthly payments. |
        What is this extra ten dollars? | My coupon took nothing off. | Do you accept cheques? |
        I want my deposit back. | The tax looks wrong. | When will I be reimbursed? |
        I paid but it says overdue. | That costs more than advertised.
    """,
    "delivery": """
        My parcel never came. | Where is my order? | The courier left it in the rain. |
        It went to the wrong street. | The box arrived crushed. | Tracking has not moved for days. |
        Can you ship it sooner? | Nobody rang the doorbell. | My package is stuck at customs. |
        The driver could not find us. | I am still waiting for the van. | Send it to my office. |
        A neighbour got my box. | Has it left the warehouse? | It is a week late. |
        The postman took it back. | Only half the items arrived. | Can it come on Saturday? |
        It was left at the gate. | My shipment got lost.
    """,
    "login": """
        I forgot my password. | My account is locked. | The reset link has expired. |
        I cannot sign in. | It says my username is unknown. | The code by text never works. |
        I keep being signed out. | My PIN is rejected. | I lost my authenticator. |
        The app will not let me in. | Too many attempts, it says. | Someone changed my passphrase. |
        My email is not recognised. | Face unlock fails every time. | I cannot access my profile. |
        My session ends at once. | It asks a security question. | My credentials are refused. |
        The captcha blocks me. | I was kicked out of my account.
    """,
}


def measure_accuracy(tickets, adapter=None):
    """Return the accuracy on `tickets` under `Program.run`, with the saved `adapter` if one is given."""
    source = RULES.replace("ADAPTER", f', adapter = "{adapter.as_posix()}"' if adapter else "")
    result = neurodl.compile(source, model=MODEL).run({"ticket": enumerate(text for text, _ in tickets)}, query="topic")
    probabilities = result["topic"].probabilities()
    is_correct = [max(MINUTES, key=lambda k: probabilities[i, k]) == topic for i, (_, topic) in enumerate(tickets)]
    return sum(is_correct) / len(is_correct)


def main(output_directory, steps=16):
    rng = random.Random(0)
    torch.manual_seed(0)
    tickets = [(text.strip(), topic) for topic, texts in TICKETS.items() for text in texts.split("|")]
    training, held_out = tickets[::2], tickets[1::2]
    shift = Module(
        RULES.replace("ADAPTER", ""),
        outputs={"shift": range(41)},
        facts={"minutes": list(MINUTES.items())},
        learn={"topic_of": Lora(rank=8)},
        model=MODEL,
        log=True,
    )
    optimizer = torch.optim.Adam(shift.parameters(), lr=2e-3)
    for step in range(1, steps + 1):
        pairs = [rng.sample(training, 2) for _ in range(4)]
        total_minutes = torch.tensor([sum(MINUTES[topic] for _, topic in pair) for pair in pairs])
        optimizer.zero_grad()
        loss = torch.nn.functional.nll_loss(shift(ticket=[[(0, a[0]), (1, b[0])] for a, b in pairs]), total_minutes)
        loss.backward()
        optimizer.step()
        print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)
    shift.learners["topic_of"].save(output_directory)
    before, after = measure_accuracy(held_out), measure_accuracy(held_out, output_directory)
    print(f"{len(held_out)} held-out tickets: {before:.1%} untuned, {after:.1%} with the adapter in {output_directory}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "topic-adapter").resolve())
