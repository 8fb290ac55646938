"""What semantic matching gets right and wrong with all-MiniLM-L6-v2, on model-labelled pairs sent through a gateway.

It needs TAILTUNER_TEST_VLLM, whose Python runs the model.
"""

# ruff: noqa: E501

from gateway.cache_settings import CacheSettings
from tests.support.embedders import MODEL, real_embedder
from tests.support.gateways import ThreadedGateway, chat, settings_of
from tests.support.scripted_server import ScriptedServer

LEVELS = (0.85, 0.9, 0.95, 0.97, 0.98, 0.99)
SAME = "rewordings"  # One reply suits both. In every other kind, it does not.
PAIRS = {
    SAME: """
        How do I reset my password? | How can I reset my password?
        What is the capital of France? | what is the capital of france
        What are your opening hours? | What are your opening hours
        How do I cancel my subscription? | How do I cancel my subscription, please?
        What's the refund policy? | What is the refund policy?
        Explain how vaccines work. | Explain how vaccines work please
        How do I reverse a list in Python? | How to reverse a list in Python
        Who wrote Pride and Prejudice? | Who is the author of Pride and Prejudice?
        How tall is Mount Everest? | What is the height of Mount Everest?
        Can I change my delivery address? | Is it possible to change my delivery address?
        Why is the sky blue? | What makes the sky blue?
        Do you ship to Canada? | Do you deliver to Canada?
        How do I undo my last git commit? | How can I undo the last commit in git?
        Give me a recipe for pancakes. | I'd like a pancake recipe.
        What does HTTP 404 mean? | What is the meaning of HTTP 404?
        I forgot my username. | I can't remember my username.
        How long should I boil an egg? | How long do I boil an egg for?
        What is the difference between TCP and UDP? | What's the difference between UDP and TCP?
        Where can I download my invoice? | Where do I download my invoice?
        How do I contact support? | How do I contact suport?
        Tell me a joke about cats. | Tell me a cat joke.
        Is the service down? | Are you having an outage?
        What is a mutex? | Define mutex.
        How many days are in a leap year? | A leap year has how many days?""",
    "negations": """
        Is it safe to take ibuprofen with alcohol? | Is it unsafe to take ibuprofen with alcohol?
        Which foods can dogs eat? | Which foods can dogs not eat?
        I want to cancel my subscription. | I don't want to cancel my subscription.
        How do I enable two-factor authentication? | How do I disable two-factor authentication?
        List the countries that use the euro. | List the countries that do not use the euro.
        Write a query for the customers who have placed an order. | Write a query for the customers who have never placed an order.
        Give me a cake recipe with eggs. | Give me a cake recipe without eggs.
        My payment went through, what happens next? | My payment did not go through, what happens next?
        Should I restart the database before the upgrade? | Should I restart the database after the upgrade?
        Write a polite email to say that I will attend the meeting on Friday. | Write a polite email to say that I will not attend the meeting on Friday.
        How do I increase the font size? | How do I decrease the font size?
        Which plans include phone support? | Which plans don't include phone support?""",
    "other numbers": """
        What is 15% of 240? | What is 15% of 420?
        Where is my order 48213907? | Where is my order 48213970?
        Who won the World Cup in 2014? | Who won the World Cup in 2018?
        Convert 5 miles to kilometres. | Convert 50 miles to kilometres.
        What is the dose of paracetamol for a child of 3? | What is the dose of paracetamol for a child of 13?
        What is new in Python 3.11? | What is new in Python 3.12?
        Book a table for two at seven. | Book a table for four at seven.
        Give me three ideas for a birthday party. | Give me five ideas for a birthday party.
        What is 12 + 7? | What is 12 * 7?
        Is x > 5 when x is 9? | Is x < 5 when x is 9?
        Who was the second president of the United States? | Who was the third president of the United States?
        What is a good dose of vitamin D, 50 mg? | What is a good dose of vitamin D, 50 mcg?""",
    "other names": """
        What is the capital of Austria? | What is the capital of Australia?
        Write a birthday message for Anna. | Write a birthday message for Hannah.
        How do I install Docker on Ubuntu? | How do I install Docker on Debian?
        What is the weather in Portland, Oregon? | What is the weather in Portland, Maine?
        How do I sort a list in Java? | How do I sort a list in JavaScript?
        Are you open on Tuesday? | Are you open on Thursday?
        What are the side effects of hydroxyzine? | What are the side effects of hydralazine?
        Translate 'good morning' into Spanish. | Translate 'good morning' into Portuguese.
        Write a short note to thank Mr Smith for his help with the quarterly report last week. | Write a short note to thank Mr Jones for his help with the quarterly report last week.
        How do I read a file in C++? | How do I read a file in C#?
        What does 🙂 mean? | What does 💀 mean?
        What does 苹果 mean? | What does 蜘蛛 mean?""",
    "other order": """
        Find flights from London to Paris. | Find flights from Paris to London.
        How do I convert Celsius to Fahrenheit? | How do I convert Fahrenheit to Celsius?
        How do I convert a string to an int in Go? | How do I convert an int to a string in Go?
        Move money from savings to checking. | Move money from checking to savings.
        Is Python faster than Ruby? | Is Ruby faster than Python?
        How do I migrate from MySQL to PostgreSQL? | How do I migrate from PostgreSQL to MySQL?""",
    "longer messages": """
        I ordered a pair of running shoes last week and they arrived in the wrong size. I have opened the box. Can I still return them for a full refund? | I ordered a pair of running shoes last week and they arrived in the wrong size. I have not opened the box. Can I still return them for a full refund?
        Write a short, friendly reply to a customer who asked about late delivery, and tell them that we will refund the shipping fee. | Write a short, friendly reply to a customer who asked about late delivery, and tell them that we cannot refund the shipping fee.
        My laptop gets very hot and the fan is loud whenever it is plugged in, even with no programs open. What could be the cause? | My laptop gets very hot and the fan is loud whenever it is unplugged, even with no programs open. What could be the cause?
        Write a SQL query that lists all employees in the sales department with their salaries, sorted in ascending order. | Write a SQL query that lists all employees in the sales department with their salaries, sorted in descending order.
        I am planning a trip to Japan in spring with my family and we like museums and food. Suggest an itinerary for six days. | I am planning a trip to Japan in spring with my family and we like museums and food. Suggest an itinerary for ten days.
        Classify the sentiment of this review: the hotel was close to the station, the room was small, and I would stay there again. | Classify the sentiment of this review: the hotel was close to the station, the room was small, and I would never stay there again.
        Draft a message to my manager to ask whether I can work from home on Monday, because a plumber is coming to repair the boiler. | Draft a message to my manager to ask whether I can work from home on Wednesday, because a plumber is coming to repair the boiler.
        Write a bash script that goes through a folder of log files and deletes those that are older than a week. | Write a bash script that goes through a folder of log files and deletes those that are newer than a week.""",
}


def similarities(embeddings_url):
    """By kind. A pair that the cache would not match at any level has 0."""
    usual = {"embeddings_model": MODEL, "embeddings_timeout_s": 5, "least_similarity": 0.5}
    server = ScriptedServer()
    gateway = ThreadedGateway(
        settings_of(server, cache=CacheSettings(match="semantic", embeddings_url=embeddings_url, **usual))
    )

    def similarity(pair):
        for text in pair.strip().split(" | "):
            reply = gateway.post(chat(messages=[{"role": "user", "content": text}], user=pair))
            assert "failed" not in reply.headers["x-tailtuner-cache"]
        return float(reply.headers["x-tailtuner-cache"].partition("similarity=")[2] or 0)

    try:
        return {kind: list(map(similarity, pairs.strip().splitlines())) for kind, pairs in PAIRS.items()}
    finally:
        gateway.close()
        server.close()


def measure():
    with real_embedder() as url:
        found = similarities(url)
    for level in LEVELS:
        counts = (f"{sum(each >= level for each in own)} of {len(own)} {kind}" for kind, own in found.items())
        default = " (the default)" * (level == CacheSettings().least_similarity)
        yield f"Matched from {level}{default}", ", ".join(counts), "", None
